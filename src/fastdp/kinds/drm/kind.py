"""DRM cards and NPUs as a Kind. Parts that only some flags need are imported when first used."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from fastdp.host.devscan import Tree
from fastdp.inventory.capabilities import (
    AddsEdits,
    AddsResources,
    HasSensors,
    HasTelemetry,
    KeepsFiles,
    MeasuresUsage,
    Repairs,
)
from fastdp.inventory.kind import HardwareKind, Item, Reporter
from fastdp.inventory.unit import Facts, Skip, Unit
from fastdp.inventory.verdicts import Readings
from fastdp.kinds.drm import missing, selection, units
from fastdp.kinds.drm.scanner import Scanner
from fastdp.kinds.drm.sensors import Sensors
from fastdp.model import Container, ContainerEdits, Device, Mount, Node, Use
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.kinds.drm.bypath import LinkFolders
    from fastdp.kinds.drm.facts import FactReader
    from fastdp.kinds.drm.repair import Repairer
    from fastdp.kinds.drm.usage import Meter
    from fastdp.parsing.document import Value
    from fastdp.telemetry import Telemetry


class Drm(
    HardwareKind,
    AddsResources,
    AddsEdits,
    KeepsFiles,
    HasSensors,
    HasTelemetry,
    Repairs,
    MeasuresUsage,
):
    options, cures = ("shares", "memory"), ("rebind", "bus-reset")

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._host = config.host
        self._links: LinkFolders | None = None
        self._scanner: Scanner | None = None

    @staticmethod
    def parse(value: "Value", config: Config) -> selection.Selector:
        return selection.parse(value, config.defaults)

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        cards = Tree(self._host.sys, self._host.dev).scan()
        found = [units.to_unit(card, self._host) for card in cards]
        if any(card.is_amd for card in cards):
            from fastdp.kinds.drm.partitions import Partitions

            return Partitions(self.config, lambda: None, patient=True).arrange(found)
        return found

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        if self.config.bypath == "links":
            from fastdp.kinds.drm.bypath import LinkFolders

            self._links = LinkFolders(self.config.state_dir)
        self._scanner = Scanner(self.config, to)
        return self._scanner

    def expand(
        self, resource: Resource, units: Sequence[Unit], earlier: Resource | None
    ) -> list[Resource]:
        """With AMD's mixed naming, each partition mode has a resource, like amd.com/cpx_nps4."""
        if self.config.resource_naming != "mixed" or resource.name != selection.AMD_RESOURCE:
            return [resource]
        return [
            replace(
                resource,
                name=f"amd.com/{mode or 'gpu'}",
                source=resource.source._replace(mode=mode),
                on_demand=True,
                expected=not resource.on_demand,
            )
            for mode in sorted({"", *(selection.mode(unit.detail) for unit in units)})
        ]

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        card, selector = unit.detail, resource.source
        if not selection.matches(card, selector):
            return None
        if objection := selection.objection(card, selector, resource.name):
            return objection
        if unit.hardware.defect:
            return Skip(unit.hardware.defect, reserved=True)
        if self.config.resource_naming == "single" and resource.name == selection.AMD_RESOURCE:
            objection = selection.differing_modes(card)
        return objection or units.to_device(card, resource, self.config)

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterable[str]:
        return missing.explain(resource.source, [unit.detail for unit in units], self._host)

    def is_current(self, unit: Unit) -> bool:
        card = Tree(self._host.sys, self._host.dev).probe(unit.name)
        nodes = [f"/dev/{card.folder}/{node.name}" for node in card.nodes] if card else []
        return bool(card and card.address == unit.address and tuple(nodes) == unit.nodes)

    def names(self, unit: Unit) -> Iterable[str | int | None]:
        return unit.address, unit.detail.device_id

    def excluded(self, resource: Resource) -> Iterable[str | int]:
        selector: selection.Selector = resource.source
        return selector.exclude

    def sensors(self, unit: Unit) -> Callable[[], Readings] | None:
        if unit.detail.is_xcp:  # It sits on its GPU, which has the sensors.
            return None
        return Sensors(unit.detail, self._host.sys, self.config.health).read

    def telemetry(self, unit: Unit) -> Callable[[], "Telemetry"] | None:
        from fastdp.kinds.drm.telemetry import DRIVERS, Reader

        card = unit.detail  # A VF's or a partition's sensors are those of its GPU.
        return Reader(card, self._host).read if card.driver in DRIVERS and not unit.on else None

    def reach(self, unit: Unit, units: Sequence[Unit]) -> set[str]:
        return self._repairer.reach(unit.detail, [each.detail for each in units])

    def settings(self, unit: Unit, units: Sequence[Unit]) -> dict[str, str]:
        return self._repairer.settings(unit.detail)

    def repair(self, settings: Mapping[str, str], cure: str) -> None:
        self._repairer.repair(settings, cure)

    def restore(self, settings: Mapping[str, str]) -> None:
        self._repairer.restore(settings)

    def describe(self, unit: Unit) -> Facts:
        facts, partition = self._facts.read(unit.detail.gpu), unit.detail.partition
        if facts.driver == "amdgpu":
            facts = self._facts.as_amds_driver(facts, unit.detail)
        if not partition:
            return facts
        return facts._replace(
            attributes={**facts.attributes, "partitionMode": partition.mode or None},
            memory=partition.memory if partition.is_divided else facts.memory,
        )

    def edits(self, resource: Resource, items: Sequence[Item]) -> ContainerEdits | None:
        host, cards = self._host, [item.unit.detail for item in items]
        nodes, mounts = [], []
        if any(card.is_amd for card in cards) and os.path.exists(f"{host.dev}/kfd"):
            nodes.append(Node(host.reported_path("/dev/kfd")))
        if self._links and (folder := self._links.folder(resource.name, cards)):
            mounts.append(Mount(folder, host.reported_path("/dev/dri/by-path")))
        return ContainerEdits(nodes, mounts) if nodes or mounts else None

    def make_files(self, resource: str, units: Sequence[Unit]) -> None:
        if self._links:
            self._links.make(resource, [unit.detail for unit in units])

    def keep_files(self, resource: str, present: Sequence[Unit]) -> None:
        if self._links:
            self._links.sync(resource, [unit.detail for unit in present])

    def drop_files(self, resource: str, mounted: Callable[[], Set[str]]) -> None:
        if self._links:
            self._links.drop_unused(resource, mounted, grace=2 * self.config.check_period)

    def usage(self, processes: Iterable[tuple[int, Container]]) -> Iterable[Use]:
        return self._meter.read(processes)

    @cached_property
    def _facts(self) -> "FactReader":
        from fastdp.kinds.drm.facts import FactReader

        return FactReader(self._host)

    @cached_property
    def _repairer(self) -> "Repairer":
        from fastdp.kinds.drm.repair import Repairer

        return Repairer(self._host.sys)

    @cached_property
    def _meter(self) -> "Meter":
        from fastdp.kinds.drm.usage import Meter

        evicts = "evict" in self.config.enforce.means
        return Meter(
            self._host, lambda: self._scanner.cards if self._scanner else (), is_thorough=evicts
        )
