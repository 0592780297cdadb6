"""Keeps one server running for each name that the snapshot gives the kubelet."""

from collections.abc import Callable
from typing import Protocol

from fastdp.deviceplugin.audit import Audit
from fastdp.deviceplugin.server import ResourceServer
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import is_driver
from fastdp.kubelet.endpoint import Endpoint


class Server(Protocol):
    """A resource's device plugin, or a DRA driver."""

    endpoint: Endpoint

    def open(self) -> None:
        """Is called again after each change."""

    def close(self) -> None: ...

    def is_listening(self) -> bool:
        """Whether the kubelet is connected, and has its devices."""

    def is_needed(self) -> bool:
        """Whether a pod that holds nothing still needs it in order to end."""

    def unready(self) -> str | None:
        """Why pods cannot have its devices yet."""


class Servers:
    """One thread at a time calls `sync`. Any thread may ask the rest."""

    def __init__(self, snapshot: Callable[[], Snapshot], make: Callable[[str], Server]) -> None:
        self._snapshot, self._make = snapshot, make
        self._servers: dict[str, Server] = {}  # Replaced, never changed in place.
        self._lasting: set[str] = set()

    def make(self) -> list[str]:
        """Makes the servers that are wanted, opens none, and returns their names. Raises Error."""
        snapshot = self._snapshot()
        # An earlier instance may have refused a claim, so a configured driver never closes.
        self._lasting |= snapshot.drivers & snapshot.placement.plugins.keys()
        needed = {name for name, server in self._servers.items() if server.is_needed()}
        wanted = [*snapshot.lists, *sorted(snapshot.drivers | self._lasting | needed)]
        new = {name: self._make(name) for name in wanted if name not in self._servers}
        self._servers = {**self._servers, **new}
        return wanted

    def sync(self) -> float | None:
        """Returns when to call it again, if a server may become needless with no new snapshot."""
        wanted, earlier = self.make(), self._servers
        self._servers = {name: earlier[name] for name in wanted}
        for server in self._servers.values():
            server.open()
        for name in earlier.keys() - self._servers.keys():
            earlier[name].close()
        snapshot = self._snapshot()
        return 1.0 if {*wanted} - {*snapshot.lists, *snapshot.drivers, *self._lasting} else None

    def is_listening(self, plugin: str) -> bool:
        return bool((server := self._servers.get(plugin)) and server.is_listening())

    def defers(self, plugin: str) -> bool:
        """Whether another instance serves it, and so owns its files on the host."""
        return bool((server := self._servers.get(plugin)) and server.endpoint.defers())

    def audits(self) -> list[Audit]:
        return [each.audit for each in self._servers.values() if isinstance(each, ResourceServer)]

    def resend(self) -> bool:
        """Sends the kubelet one device list again. Returns whether there is one to send."""
        ends = (server.endpoint for name, server in self._servers.items() if not is_driver(name))
        if serving := next((each for each in ends if each.is_serving), None):
            serving.link.resend()
        return serving is not None

    def unready(self) -> list[str]:
        """An earlier name that is served only for its holders does not count."""
        placement = self._snapshot().placement
        reasons = [f"{kind}: starting" for kind in placement.pending]
        for plugin, resources in placement.plugins.items():
            server = self._servers.get(plugin)
            why = server.unready() if server else "its socket is not open yet"
            # A driver's resources that have devices give the reason for those that have none.
            stocked = dict.fromkeys(item.resource for item in placement.of_plugin(plugin))
            reasons += [f"{each.name}: {why}" for each in stocked or resources if why]
        return reasons
