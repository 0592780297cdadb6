"""Labels the node with its GPUs."""

import re
from collections.abc import Callable, Mapping, Sequence

from fastdp.cluster.api import Api
from fastdp.inventory.kind import Item


def describe(resource: str, present: Sequence[Item]) -> dict[str, str]:
    """The labels for one resource's GPUs that are there, healthy or not."""
    gpus = [facts for item in present if (facts := item.facts()).product]
    if not gpus:
        return {}
    domain, _, name = resource.partition("/")
    key = f"{domain}/{name[:57]}"
    models = {str(gpu.product) for gpu in gpus}
    model = models.pop() if len(models) == 1 else "mixed"
    labels = {
        f"{key}.count": str(len(gpus)),
        f"{key}.model": re.sub(r"[^A-Za-z0-9.]+", "-", model)[:63].strip("-."),
    }
    if least := min(gpu.memory or 0 for gpu in gpus):
        labels[f"{key}.vram"] = str(least >> 20)  # a bare number, so that Gt and Lt work on it
    return labels


class Labeller:
    """Server-side apply removes the labels that we stop listing, across restarts too."""

    def __init__(self, api: Api, node: str, wanted: Callable[[], Mapping[str, str]]) -> None:
        self._api, self._node, self._wanted = api, node, wanted
        self._applied: Mapping[str, str] | None = None

    def sync(self) -> None:
        path, wanted = f"/api/v1/nodes/{self._node}", self._wanted()
        metadata = self._api.get(path)["metadata"]
        if wanted == self._applied and wanted.items() <= metadata.get("labels", {}).items():
            return
        ours = {"name": self._node, "uid": metadata["uid"], "labels": wanted}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": ours}
        self._api.send("PATCH", path, node, fieldManager="fastdp", force="true")
        self._applied = wanted
