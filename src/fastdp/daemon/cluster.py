"""Wires the features that talk to the API server. The default daemon never imports this."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fastdp.cluster import condition, labels
from fastdp.cluster.announcer import Announcer
from fastdp.cluster.api import Api
from fastdp.cluster.cordons import NodeCordons
from fastdp.cluster.events import Event, Recorder
from fastdp.cluster.node import NodeLabels, NodeWatch
from fastdp.cluster.rejected import delete_rejected
from fastdp.daemon.core import Core
from fastdp.health.notices import Notice
from fastdp.inventory.capabilities import LabelsNode
from fastdp.model import is_lost
from fastdp.runtime.periodic import Periodic

if TYPE_CHECKING:
    from fastdp.report import Report


class Cluster:
    def __init__(self, core: Core) -> None:
        self._core, config = core, core.config.cluster
        config.check_node()
        self.api, self._node = Api(config.kubeconfig), config.node
        self.workers: dict[str, Periodic] = {}
        """To be started once the resources are on offer."""
        self._labels: NodeLabels | None = None
        self._reporter: Periodic | None = None
        if config.events:
            self._announce()
        if config.events or (core.config.dra and core.config.dra.evict):
            core.notices.subscribe(partial(self._tell, self._recorder))
        self._cordons = self._follow_cordons() if config.cordons else None
        if config.labels is not None:
            self._label(config.labels)
        if config.delete_rejected:
            self._delete_rejected()

    def record(self, event: Event) -> None:
        if self._core.config.cluster.events:
            self._recorder.record(event)
        self.report_soon()  # Each step of healing has an Event.

    def report_soon(self, _: object = None) -> None:
        if self._reporter:
            self._reporter.wake()

    def report(
        self, describe: Callable[[], "Report"], verbs: Mapping[str, Callable[[str], object]]
    ) -> Periodic:
        """Returns the worker that keeps the report, and the condition with it."""
        from fastdp.cluster.report import Reporter

        core, reporter = self._core, Reporter(self._condition, self._watch, describe, verbs)
        period = min(core.config.check_period, condition.HEARTBEAT)
        self._reporter = worker = Periodic("report the GPUs", reporter.sync, period, 1.0)
        self._watch.subscribe(lambda: worker.hurry() if reporter.is_asked() else None)
        core.reconciler.follow(worker.wake)
        core.roster.subscribe(worker.wake)
        core.notices.subscribe(worker.wake)
        return worker

    def cordon_targets(self) -> Mapping[str, Sequence[str]]:
        return self._cordons.targets() if self._cordons else {}

    def warn(self, reason: str, message: str) -> None:
        self.record(Event("Warning", reason, message))

    def apply_cordons(self) -> None:
        """Call it once the devices are known, and before they are offered."""
        if self._cordons:
            self._watch.subscribe(self._cordons.apply)
            self._cordons.apply()

    def follow_labels(self, on_change: Callable[[], object]) -> NodeLabels:
        self._labels = NodeLabels(self._watch, self._core.config.state_dir, self._core.writer)
        self._watch.subscribe(on_change)
        return self._labels

    def unready(self) -> list[str]:
        is_waiting = self._labels and self._labels.current is None
        return ["the config waits for the node's labels"] if is_waiting else []

    @cached_property
    def _watch(self) -> NodeWatch:
        watch = NodeWatch(self.api, self._node)
        watch.look_first()
        self._core.supervisor.start("node", watch.worker)
        return watch

    @cached_property
    def _recorder(self) -> Recorder:
        # It has a client of its own, since a Retry-After for Events would make Prepare wait too.
        recorder = Recorder(Api(self._core.config.cluster.kubeconfig), self._node)
        self.workers["events"] = recorder.worker
        return recorder

    @cached_property
    def _condition(self) -> condition.Condition:
        core = self._core
        return condition.Condition(self.api, self._node, core.snapshot, core.roster, core.servers)

    def _tell(self, recorder: Recorder, notice: Notice) -> None:
        for pod in (None, *notice.pods):
            recorder.record(Event("Warning", notice.reason, notice.message, pod))

    def _announce(self) -> None:
        core = self._core
        announcer = Announcer(self._recorder.record, core.refreshed, core.servers.defers)
        self.workers["announcer"] = announcer.worker
        core.changes.subscribe(announcer.note)
        if not core.config.cluster.report:
            setter = Periodic("set the condition", self._condition.sync, condition.HEARTBEAT, 1.0)
            self.workers["condition"] = setter
            core.reconciler.follow_devices(setter.wake)
            core.roster.subscribe(setter.wake)

    def _follow_cordons(self) -> NodeCordons:
        core = self._core
        cordons = NodeCordons(
            self._watch,
            core.snapshot,
            core.config.state_dir,
            core.writer,
            on_faults=lambda faults: core.reconciler.set_faults("annotation", faults),
            record=self._recorder.record,
        )
        # A new device may be the one that is named.
        core.reconciler.follow_devices(lambda _: cordons.apply())
        return cordons

    def _label(self, fixed: Sequence[tuple[str, str]]) -> None:
        def wanted() -> dict[str, str]:
            snapshot, found = self._core.snapshot(), dict[str, str]()
            for name, items in snapshot.placement.by_resource.items():
                # A cut that comes and goes with a claim would make the labels flicker.
                lasting = (
                    i for i in items if not (i.unit.hardware.cut and i.unit.hardware.cut_from)
                )
                found |= labels.describe(name, snapshot.present(lasting))
            present = snapshot.present(snapshot.placement.items)
            for kind, units in snapshot.placement.found:
                if isinstance(kind, LabelsNode):
                    found |= kind.labels(
                        [item for item in present if item.kind is kind],
                        [each for each in units if not is_lost(snapshot.faults.get(each.key, ()))],
                        [each for each, its in snapshot.placement.resources.items() if its is kind],
                    )
            return found | dict(fixed)

        def sync() -> None:
            if not self._core.snapshot().placement.pending:  # Labels must not vanish at each start.
                labeller.sync()

        labeller = labels.Labeller(self.api, self._node, wanted)
        worker = Periodic("label the node", sync, self._core.config.check_period, 0.5)
        self.workers["labels"] = worker
        self._core.reconciler.follow_devices(worker.wake)

    def _delete_rejected(self) -> None:
        def delete() -> None:
            snapshot = self._core.snapshot()
            delete_rejected(
                self.api, self._node, {*snapshot.placement.by_resource, *snapshot.lists}
            )

        period = self._core.config.check_period
        self.workers["rejected"] = Periodic("delete rejected pods", delete, period)
