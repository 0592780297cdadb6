"""Tells whether an evicted pod's replacement could still be sent to the GPU that has failed."""

from collections.abc import Callable, Sequence

from fastdp.cluster.api import Api, ApiError
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot

_STATUS_LAG = 15.0  # Seconds. The kubelet tells the API server of a change within ten.


class Scheduler:
    def __init__(self, api: Api, node: str, is_withdrawn: Callable[[Item], bool]) -> None:
        """`is_withdrawn` says whether the published slices show a DRA device's fault."""
        self._api, self._node, self._is_withdrawn = api, node, is_withdrawn

    def avoids(self, items: Sequence[Item], snapshot: Snapshot, waited: float) -> bool:
        """A claim would keep a dead GPU, so no wait is too long for the slices."""
        resources = {i.terms.plugin for i in items if not i.terms.is_dra and waited < _STATUS_LAG}
        return all(self._is_withdrawn(item) for item in items if item.terms.is_dra) and all(
            self._fits(resource, snapshot) for resource in resources
        )

    def _fits(self, resource: str, snapshot: Snapshot) -> bool:
        """The kubelet fails a pod for which it has no healthy ID, and a Job counts that."""
        healthy = {
            each
            for row in snapshot.lists.get(resource, ())
            if not any(f.loses_work or not row.is_held for f in snapshot.faults.get(row.key, ()))
            for each in row.ids
        }
        held = {i for a in snapshot.every_allocation() if a.terms.plugin == resource for i in a.ids}
        if len(held) <= len(healthy):
            return True
        try:
            status = self._api.get(f"/api/v1/nodes/{self._node}").get("status", {})
        except ApiError:
            return False
        count = status.get("allocatable", {}).get(resource, "0")
        return count.isdecimal() and int(count) <= len(healthy)
