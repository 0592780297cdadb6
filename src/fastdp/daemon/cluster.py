"""Wires the features that talk to the API server. The default daemon never imports this."""

from collections.abc import Callable, Sequence
from functools import cached_property

from fastdp.allocations.holders import Holders
from fastdp.allocations.offer import Offer
from fastdp.cluster import condition, labels
from fastdp.cluster.announcer import Announcer
from fastdp.cluster.api import Api
from fastdp.cluster.cordons import NodeCordons
from fastdp.cluster.events import Event, Recorder
from fastdp.cluster.node import NodeLabels, NodeWatch
from fastdp.cluster.rejected import delete_rejected
from fastdp.daemon.sources import Kinds
from fastdp.health.board import Board
from fastdp.health.changelog import Change
from fastdp.inventory.capabilities import (
    LabelsNode,
)
from fastdp.model import Pod
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.settings import Config


class Cluster:
    def __init__(
        self,
        config: Config,
        kinds: Kinds,
        board: Board,
        offers: Callable[[], Sequence[Offer]],
        holders: Holders,
        supervisor: Supervisor,
    ) -> None:
        self._config, self._kinds, self._board = config, kinds, board
        self._offers, self._supervisor = offers, supervisor
        config.cluster.check_node()
        self.api, self._node = Api(config.cluster.kubeconfig), config.cluster.node
        self.workers: dict[str, Periodic] = {}
        """To be started once the resources are on offer, and woken after each edit."""
        self._labels: NodeLabels | None = None
        self._announcer = self._announce(holders) if config.cluster.events else None
        self._cordons = self._follow_cordons() if config.cluster.cordons else None
        if config.cluster.labels is not None:
            self._label(config.cluster.labels)
        if config.cluster.delete_rejected:
            self._delete_rejected()

    def on_change(self, change: Change) -> None:
        if self._announcer:
            self._announcer.note(change)
            self.workers["condition"].wake()

    def warn(self, reason: str, message: str, pods: Sequence[Pod]) -> None:
        """Makes an Event on the node, and one on each pod."""
        for pod in (None, *pods) if self._announcer else ():
            self._recorder.record(Event("Warning", reason, message, pod))

    def apply_cordons(self) -> None:
        if self._cordons:
            self._cordons.apply()

    def follow_labels(self, on_change: Callable[[], object]) -> NodeLabels:
        self._labels = NodeLabels(self._watch, self._config.state_dir)
        self._watch.subscribe(on_change)
        self._supervisor.start("node labels", self._labels.worker)
        return self._labels

    def unready(self) -> list[str]:
        is_waiting = self._labels and self._labels.current is None
        return ["a nodeSelector waits for the node's labels"] if is_waiting else []

    @cached_property
    def _watch(self) -> NodeWatch:
        watch = NodeWatch(self.api, self._node)
        watch.look_first()
        self._supervisor.start("node", watch.worker)
        return watch

    @cached_property
    def _recorder(self) -> Recorder:
        # It has a client of its own, since a Retry-After for Events would make Prepare wait too.
        recorder = Recorder(Api(self._config.cluster.kubeconfig), self._node)
        self.workers["events"] = recorder.worker
        return recorder

    def _announce(self, holders: Holders) -> Announcer:
        announcer = Announcer(self._recorder.record, self._offers, holders)
        sync = condition.Condition(self.api, self._node, self._offers).sync
        self.workers["announcer"] = announcer.worker
        self.workers["condition"] = Periodic("set the condition", sync, condition.HEARTBEAT, 1.0)
        return announcer

    def _follow_cordons(self) -> NodeCordons:
        state_dir = self._config.state_dir
        cordons = NodeCordons(self._watch, self._board, state_dir, self._recorder.record)
        self.workers |= {"node cordons": cordons.worker, "stored cordons": cordons.saver}
        self._board.subscribe(cordons.worker.wake)  # A new device may be the one that is named.
        return cordons

    def _label(self, fixed: Sequence[tuple[str, str]]) -> None:
        def wanted() -> dict[str, str]:
            found: dict[str, str] = {}
            snapshots = self._board.snapshots()
            for snapshot in snapshots:
                found |= labels.describe(snapshot)
            for kind in self._kinds.loaded.values():
                if isinstance(kind, LabelsNode):
                    found |= kind.labels(
                        [i for s in snapshots if s.kind is kind for i in s.present()]
                    )
            return found | dict(fixed)

        sync = labels.Labeller(self.api, self._node, wanted).sync
        self.workers["labels"] = Periodic("label the node", sync, self._config.check_period, 0.5)
        self._board.subscribe(self.workers["labels"].wake)

    def _delete_rejected(self) -> None:
        self.workers["rejected"] = Periodic(
            "delete rejected pods",
            lambda: delete_rejected(self.api, self._node, {each.name for each in self._offers()}),
            self._config.check_period,
        )
