"""Intel's monitoring resource: one ID, `all`, that gives every Intel GPU that is offered.

A resource's source is the driver whose GPUs it gives, or None for all of them.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fastdp.host.follow import RESCAN_PERIOD
from fastdp.inventory.capabilities import AddsEdits
from fastdp.inventory.kind import Item, Kind, Reporter
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.unit import Unit
from fastdp.model import ContainerEdits, Device, Node
from fastdp.parsing.values import INTEL
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource


class Monitoring(Kind, AddsEdits):
    monitors = INTEL

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._snapshot: Callable[[], Snapshot] = Snapshot

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        units = []
        for resource in resources:
            if _monitored(resource, self._snapshot().placement.items):
                device = Device("all", fault=None if self._present(resource) else "no GPU is left")
                units.append(Unit(resource.name, device.name, device, resource.name))
        return units

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        def report() -> None:
            to.report(self.scan(resources))

        worker = Periodic("follow the GPUs", report, RESCAN_PERIOD)
        self._snapshot = to.follow(worker.wake)
        return worker

    def edits(self, resource: Resource, items: Sequence[Item]) -> ContainerEdits:
        """Each GPU's nodes, healthy or not, and those of its management engine."""
        host, gpus = self.config.host, self._present(resource)
        # Intel's pod does not mount /dev/mei*, so the names come from sysfs.
        devices = (Path(host.sys, "class/drm", gpu.unit.name, "device") for gpu in gpus)
        engines = [each for device in devices for each in sorted(device.glob("*.mei-*/mei/mei*"))]
        nodes = [node for gpu in gpus for node in gpu.device.nodes]
        return ContainerEdits(
            [*nodes, *(Node(host.reported_path(f"/dev/{e.name}")) for e in engines)]
        )

    def _present(self, resource: Resource) -> list[Item]:
        snapshot = self._snapshot()
        return _monitored(resource, snapshot.present(snapshot.placement.items))


def _monitored(resource: Resource, items: Iterable[Item]) -> list[Item]:
    described = ((item, item.facts()) for item in items if item.kind.is_hardware)
    return [
        item
        for item, facts in described
        if facts.vendor == INTEL
        and facts.type in ("gpu", "vf")
        and resource.source in (None, facts.driver)
    ]
