"""The devices that a library user's `scan` returns. A resource's source is the user's Plugin."""

import os
from collections.abc import Iterator, Sequence

from fastdp.host.follow import Follower
from fastdp.host.gpunodes import GpuNodes
from fastdp.inventory import limits
from fastdp.inventory.kind import Kind, Reporter
from fastdp.inventory.unit import Facts, Part, Unit
from fastdp.model import Error
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource


class Custom(Kind):
    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        # Without the daemon's flags, a plugin's own `fault` is its devices' only health.
        self.sits_on = ("drm",) if config.state_dir else ()

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        return [unit for resource in resources for unit in self._scan(resource)]

    def paths(self, resources: Sequence[Resource]) -> list[str]:
        return [os.fspath(path) for resource in resources for path in resource.source.watch]

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        period = resources[0].source.rescan_period
        return Follower(
            lambda: self.paths(resources), lambda: to.report(self.scan(resources)), period
        )

    def describe(self, unit: Unit) -> Facts:
        return Facts("custom", {"name": unit.name}, numa_node=unit.detail.numa_node)

    def _scan(self, resource: Resource) -> Iterator[Unit]:
        devices, host = list(resource.source.scan()), self.config.host
        try:
            limits.check_devices(devices)
        except Error as error:
            raise Error(f"{resource.name}: {error}") from None
        gpus = GpuNodes(host)
        for device in devices:
            nodes = tuple(host.node_path(node.host_path) for node in device.nodes)
            paths = list(map(host.resolve, nodes)) if self.sits_on else []
            yield Unit(
                key=f"{resource.name} {device.name}",
                name=device.name,
                detail=device,
                resource=resource.name,
                nodes=nodes,
                on=tuple(dict.fromkeys(each for path in paths for each in gpus.addresses(path))),
                occupies=tuple(Part(card.address) for path in paths for card in gpus.cards(path)),
            )
