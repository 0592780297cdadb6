"""Applies the config files at the start, and again after each edit or change of node labels."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastdp.config import file, load
from fastdp.daemon.core import Core
from fastdp.daemon.features import Features
from fastdp.daemon.refusals import Inputs, Refusals
from fastdp.host.files import Unreadable
from fastdp.host.follow import RESCAN_PERIOD, Follower
from fastdp.model import Error, Refusal
from fastdp.settings import MAX_RESOURCES, Resource

if TYPE_CHECKING:
    from fastdp.cluster.node import NodeLabels

log = logging.getLogger(__name__)


class Reloader:
    """Its constructor applies the files, and raises Error if there is nothing to fall back on."""

    def __init__(
        self, core: Core, features: Features, apply: Callable[[Sequence[Resource]], None]
    ) -> None:
        self._config, self._kinds, self._features = core.config, core.kinds, features
        self._apply_resources, self._refusals = apply, Refusals(core.config.state_dir)
        self._labels: NodeLabels | None = None  # Made when an entry first has a nodeSelector.
        self._follower: Follower | None = None
        self._named: list[str] = []  # The files that a refused edit names.
        self._tried: Inputs | None = None  # None if the files could not be read.
        self._applied = Inputs({}, {})
        self._resources: Sequence[Resource] = ()
        self._follower = self.worker = Follower(
            lambda: list(dict.fromkeys([*core.config.files, *self._applied.texts, *self._named])),
            lambda: self._refresh() if self._follower else self._start(),
            min(core.config.check_period, RESCAN_PERIOD),
            on_problem=self._refuse,
        )
        self._follower.wake()

    def _start(self) -> None:
        try:
            inputs = self._read()
            self._apply(inputs, self._resolve(inputs))
            self._refusals.recall(inputs)  # They are valid now, so the next refresh removes it.
        except Error as error:
            last_good = self._refusals.recall(self._tried) if self._tried else None
            if not last_good and isinstance(error, load.OnlyOthers):
                self._apply(inputs, error.others)  # The first refresh then says what is wrong.
                return
            if not last_good or not self._has_our_files(last_good):
                raise
            log.warning("the config was refused before this start: serving the last good one")
            texts, labels = last_good
            self._apply(
                last_good, load.resources(texts, self._config, partial(load.matches, labels))
            )

    def _has_our_files(self, inputs: Inputs) -> bool:
        """One of ours may be a folder."""
        ours = set(self._config.files)
        return ours == {path if path in ours else os.path.dirname(path) for path in inputs.texts}

    def _refresh(self) -> None:
        inputs = self._read()
        has_labels = self._labels is not None and self._labels.current is not None
        if has_labels or inputs != self._applied:
            resources = self._resolve(inputs)
            if inputs != self._applied or resources != self._resources:
                self._apply(inputs, resources)
        self._named = []
        self._refusals.forget()
        self._features.set_refusal(None)

    def _read(self) -> Inputs:
        self._tried = None
        try:
            self._tried = Inputs(load.read(self._config), {})
        except Error as error:
            if not isinstance(error, Unreadable):
                # The file is too large or is not text, so the complaint stands in for it.
                self._tried = Inputs(dict.fromkeys(self._config.files, str(error)), {})
            raise
        return self._tried

    def _resolve(self, inputs: Inputs) -> Sequence[Resource]:
        """Fills in `inputs.labels`."""

        def matches(selector: file.Selector) -> bool | None:
            if not self._labels:
                self._labels = self._features.connect().follow_labels(self._wake)
            if (labels := self._labels.current) is None and self._follower:
                # Applying an edit without them would withdraw resources that are being served.
                raise Error("the API server has not told this node's labels yet")
            if is_met := load.matches(labels, selector):
                inputs.labels.update(selector)
            return is_met

        return load.resources(inputs.texts, self._config, matches)

    def _apply(self, inputs: Inputs, resources: Sequence[Resource]) -> None:
        texts, earlier = inputs.texts, self._applied.texts
        edited = ", ".join(path for path in texts if texts[path] != earlier.get(path))
        cause = edited or "the node's new labels"
        try:
            self._apply_resources(resources)
        except Error as error:
            # The cause may be a file that the edit names, so retry when one of those changes.
            batches = self._kinds.batches(resources[:MAX_RESOURCES])
            self._named = [path for kind, batch in batches for path in kind.paths(batch)]
            is_named = not earlier or str(error).startswith(tuple(texts))
            raise Error(str(error) if is_named else f"{cause}: {error}") from None
        if earlier:
            log.info("applied %s", cause)
        self._applied, self._resources = inputs, resources

    def _refuse(self, reason: str) -> None:
        try:
            if self._tried and self._tried != self._applied:
                self._refusals.store(self._tried, self._applied)
        except OSError as failure:
            reason += f"; a restart would fail, since that cannot be stored: {failure.strerror}"
        self._features.set_refusal(Refusal(reason, time.time()))

    def _wake(self) -> None:
        if self._follower:
            self._follower.wake()
