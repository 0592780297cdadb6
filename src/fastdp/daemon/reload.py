"""Applies the config files at the start, and again after each edit or change of node labels."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastdp.allocations.promises import Breach, Stake
from fastdp.config import file, load
from fastdp.daemon.features import Features
from fastdp.daemon.refusals import Inputs, Record, Refusals
from fastdp.daemon.sources import Kinds
from fastdp.host.files import Unreadable
from fastdp.host.follow import RESCAN_PERIOD, Follower
from fastdp.kubelet import podresources
from fastdp.model import Error, Refusal
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.cluster.node import NodeLabels

log = logging.getLogger(__name__)

_PickLabels = Callable[["NodeLabels"], Mapping[str, str] | None]


class Reloader:
    """Its constructor applies the files, and raises Error if there is nothing to fall back on."""

    def __init__(
        self,
        config: Config,
        kinds: Kinds,
        features: Features,
        apply: Callable[[Sequence[Resource]], None],
    ) -> None:
        self._config, self._kinds, self._features = config, kinds, features
        self._apply_resources, self._refusals = apply, Refusals(config.state_dir)
        self._labels: NodeLabels | None = None  # Made when an entry first has a nodeSelector.
        self._follower: Follower | None = None
        self._named: list[str] = []  # The files that a refused edit names.
        self._tried: Inputs | None = None  # None if the files could not be read.
        self._breach: Breach | None = None
        self._applied = Inputs({}, {})
        self._resources: Sequence[Resource] = ()
        # A refused edit is tried again in each period, since the pod in its way may have gone.
        self._follower = self.worker = Follower(
            lambda: [*config.files, *self._named],
            lambda: self._refresh() if self._follower else self._start(),
            min(config.check_period, RESCAN_PERIOD),
            on_problem=self._refuse,
        )
        self._follower.wake()

    def _start(self) -> None:
        """Starts from the stored labels, so that a change while we were down is checked too."""
        try:
            resources = self._resolve(inputs := self._read(), _stored_labels)
            refused = self._refusals.recall(inputs)
            # If nothing can ever say who holds what, a restart is how an operator applies an edit.
            can_know = podresources.is_served(self._config.kubelet.root)
            stakes = [s for s in refused.stakes if can_know or s.driver] if refused else []
            self._apply(inputs, resources, stakes)
        except Error:
            refused = self._refusals.recall(self._tried) if self._tried else None
            if not refused or refused.last_good.texts.keys() != set(self._config.files):
                raise
            log.warning("the config was refused before this start: serving the last good one")
            texts, labels = refused.last_good
            resources = load.resources(texts, self._config, partial(load.matches, labels))
            self._apply(refused.last_good, resources)
        else:
            if refused:
                message = "applied a config that was refused before this start"
                self._features.warn("ConfigApplied", message)

    def _refresh(self) -> None:
        inputs = self._read()
        has_labels = self._labels is not None and self._labels.current is not None
        if has_labels or inputs != self._applied:
            resources = self._resolve(inputs, _known_labels)
            if inputs != self._applied or resources != self._resources:
                # The device at stake may be absent just now, and so escape the check of an edit.
                refused = self._refusals.recall(inputs)
                self._apply(inputs, resources, refused.stakes if refused else ())
        self._named = []
        self._refusals.forget()
        self._features.set_refusal(None)

    def _read(self) -> Inputs:
        self._tried = self._breach = None
        try:
            self._tried = Inputs(load.read(self._config), {})
        except Error as error:
            if not isinstance(error, Unreadable):
                # The file is too large or is not text, so the complaint stands in for it.
                self._tried = Inputs(dict.fromkeys(self._config.files, str(error)), {})
            raise
        return self._tried

    def _resolve(self, inputs: Inputs, pick: _PickLabels) -> Sequence[Resource]:
        """Fills in `inputs.labels`."""

        def matches(selector: file.Selector) -> bool | None:
            if not self._labels:
                self._labels = self._features.connect().follow_labels(self._wake)
            if is_met := load.matches(pick(self._labels), selector):
                inputs.labels.update(selector)
            return is_met

        return load.resources(inputs.texts, self._config, matches)

    def _apply(
        self, inputs: Inputs, resources: Sequence[Resource], stakes: Sequence[Stake] = ()
    ) -> None:
        texts, earlier = inputs.texts, self._applied.texts
        edited = ", ".join(path for path in texts if texts[path] != earlier.get(path))
        cause = edited or "the node's new labels"
        try:
            self._features.check_free(stakes)
            self._apply_resources(resources)
        except Error as error:
            # The cause may be a file that the edit names, so retry when one of those changes.
            batches = self._kinds.batches(resources)
            self._named = [path for kind, batch in batches for path in kind.paths(batch)]
            self._breach = error if isinstance(error, Breach) else None
            is_named = not earlier or str(error).startswith(tuple(texts))
            raise Error(str(error) if is_named else f"{cause}: {error}") from None
        if earlier:
            log.info("applied %s", cause)
        self._applied, self._resources = inputs, resources

    def _refuse(self, reason: str) -> None:
        breach = self._breach or Breach(reason, (), ())
        try:
            if self._tried and self._tried != self._applied:
                self._refusals.store(self._tried, Record(self._applied, breach.stakes))
        except OSError as failure:
            reason += f"; a restart would apply it, since it cannot be stored: {failure.strerror}"
        self._features.set_refusal(Refusal(reason, time.time(), breach.pods))

    def _wake(self) -> None:
        if self._follower:
            self._follower.wake()


def _stored_labels(labels: "NodeLabels") -> Mapping[str, str] | None:
    return labels.current if labels.stored is None else labels.stored


def _known_labels(labels: "NodeLabels") -> Mapping[str, str]:
    """Applying an edit without them would withdraw resources that are being served."""
    if (current := labels.current) is None:
        raise Error("the API server has not told this node's labels yet")
    return current
