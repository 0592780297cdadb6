"""Follows this node's own object, for its labels and annotations."""

import contextlib
import os
from collections.abc import Callable, Mapping

from fastdp.cluster.api import Api, ApiError, Json
from fastdp.host import statefile
from fastdp.runtime.periodic import Periodic

_FIRST_LOOK = 2.0


def state_path(state_dir: str, name: str) -> str:
    return os.path.join(state_dir, "node-v1", f"{name}.json")


class NodeWatch:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self._node = api, node
        self.metadata: Json | None = None  # None until the API server has answered.
        self._subscribers: tuple[Callable[[], object], ...] = ()
        self.worker = Periodic("watch the node", self._watch, 1.0)

    def subscribe(self, subscriber: Callable[[], object]) -> None:
        """It is called after each change, and must not block."""
        self._subscribers += (subscriber,)

    def look_first(self) -> None:
        """Waits a moment for the first answer. Without it, the watch goes on trying."""
        with contextlib.suppress(ApiError):
            self._look(_FIRST_LOOK)

    def _look(self, timeout: float = 10) -> None:
        found = self._api.get_within(f"/api/v1/nodes/{self._node}", timeout)["metadata"]
        metadata = {key: found.get(key, {}) for key in ("labels", "annotations")}
        if metadata != self.metadata:
            self.metadata = metadata
            for subscriber in self._subscribers:
                subscriber()

    def _watch(self) -> None:
        for _ in self._api.watch("/api/v1/nodes", fieldSelector=f"metadata.name={self._node}"):
            self._look()


class NodeLabels:
    """The labels are stored, so that a start during an API outage serves what it served before."""

    def __init__(self, watch: NodeWatch, state_dir: str, writer: statefile.Writer) -> None:
        self._watch, self._writer, self._path = watch, writer, state_path(state_dir, "labels")
        self._stored = stored_labels(state_dir)
        watch.subscribe(self._store)
        self._store()

    @property
    def current(self) -> Mapping[str, str] | None:
        """None if they have never been seen."""
        metadata = self._watch.metadata
        return metadata["labels"] if metadata else self._stored

    def _store(self) -> None:
        if metadata := self._watch.metadata:
            self._writer.save(self._path, {"labels": metadata["labels"]}, "the node's labels")


def stored_labels(state_dir: str) -> Mapping[str, str] | None:
    return statefile.load(state_path(state_dir, "labels"), lambda record: dict(record["labels"]))
