"""A whole kind of device: each /dev/toy* is a toy, with its temperature in /sys/class/toy."""

from pathlib import Path

from fastdp.host.files import peek
from fastdp.inventory.capabilities import (
    HasSensors,
)
from fastdp.inventory.kind import HardwareKind
from fastdp.inventory.unit import Facts, Hardware, Part, Skip, Unit
from fastdp.model import Device, Node, share_ids
from fastdp.parsing import values


class Toys(HardwareKind, HasSensors):
    options = ("shares",)

    @staticmethod
    def parse(value, config):
        """`toy: {exclude: [toy1]}` becomes the resource's source."""
        exclude = value.fields("exclude").get("exclude")
        return exclude.read_set(values.name) if exclude else frozenset()

    def paths(self, resources):
        return [self.config.host.dev]

    def scan(self, resources):
        return [
            Unit(
                key=f"toy {node.name}",
                name=node.name,
                detail=None,
                nodes=(f"/dev/{node.name}",),
                occupies=(Part.of_node(f"/dev/{node.name}", self.config.host),),
                hardware=Hardware(dra_name=node.name),
            )
            for node in sorted(Path(self.config.host.dev).glob("toy*"))
        ]

    def select(self, unit, resource):
        if unit.name in resource.source:
            return Skip(f"excluded from {resource.name}")
        nodes = [Node(self.config.host.reported_path(path)) for path in unit.nodes]
        return Device(unit.name, ids=share_ids(unit.name, resource.shares), nodes=nodes)

    def sensors(self, unit):
        def read():
            degrees = int(peek(f"{self.config.host.sys}/class/toy/{unit.name}", 16) or 0)
            return {"melting": f"it is at {degrees} C" if degrees > 50 else None}

        return read

    def describe(self, unit):
        return Facts("toy", {"colour": "red"}, model="Toy 1", memory=1 << 30)
