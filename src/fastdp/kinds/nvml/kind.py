"""NVIDIA GPUs as a Kind. Parts that only some flags need are imported when first used."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from fastdp.host import pci
from fastdp.inventory.capabilities import (
    AddsEdits,
    AddsResources,
    HasSensors,
    LabelsNode,
    MeasuresUsage,
    ValidatesRequests,
)
from fastdp.inventory.kind import HardwareKind, Item, Reporter
from fastdp.inventory.unit import Facts, Skip, Unit, UnusableDevice
from fastdp.inventory.verdicts import Readings
from fastdp.kinds.nvml import facts, options, selection, units, xids
from fastdp.kinds.nvml.driver import Driver
from fastdp.kinds.nvml.options import Options
from fastdp.kinds.nvml.records import Member
from fastdp.kinds.nvml.selection import Request
from fastdp.kinds.nvml.sensors import Sensors
from fastdp.kinds.nvml.tracker import PATIENCE, Tracker
from fastdp.model import Container, ContainerEdits, Device, Error, Use
from fastdp.parsing import values
from fastdp.runtime.calls import Call
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.kinds.nvml.usage import Meter
    from fastdp.parsing.document import Value

log = logging.getLogger(__name__)


class Nvidia(
    HardwareKind, AddsResources, AddsEdits, ValidatesRequests, HasSensors, LabelsNode, MeasuresUsage
):
    options = ("shares", "memory")

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._at_start = _read_options(config)
        optional = bool(config.auto) and not self._at_start.fail_on_init_error
        self._driver = Driver(config.host, self._at_start.nvidia_driver_root, optional=optional)
        self._xids = xids.Filter()
        self._tracker: Tracker | None = None

    @staticmethod
    def parse(value: "Value", config: Config) -> Request:
        return selection.request(selection.parse(value), config.nvidia.flags)

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        look = Call(self._driver.look, PATIENCE)
        gpus = look.result() if wait([look], PATIENCE).done else []
        if problem := self._driver.problem if look.done() else "NVML does not answer":
            if self._at_start.fail_on_init_error:
                raise Error(problem)
            log.warning("%s", problem)
        return list(units.to_units(gpus, self._dev(), self.config.host))

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        self._tracker = Tracker(self.config, self._at_start, self._driver, self._xids, to)
        return self._tracker

    def expand(
        self, resource: Resource, units: Sequence[Unit], earlier: Resource | None
    ) -> list[Resource]:
        """Adds a resource for each new name of a sharing entry, and for each MIG profile."""
        source = resource.source._replace(name=resource.name)
        members = sorted((unit.detail for unit in units), key=lambda member: member.gpu.number)
        wanted = [member for member in members if self._wants(member, source)]
        source = selection.pin_counts(source, wanted, earlier and earlier.source)
        added = {selection.resource_name(member, source) for member in wanted} - {resource.name}
        policy = resource.policy
        if not policy and (source.options.sharing or resource.shares > 1):
            policy = source.options.shared_devices_allocation_policy
        first = replace(resource, source=source, policy=policy)
        return [first, *(replace(first, name=n) for n in sorted(added))]

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        member, source = unit.detail, resource.source
        if not selection.matches(member, source.selector):
            return None
        if skip := selection.objection(member, source.options.mig_strategy, self.config.defaults):
            return skip
        if selection.resource_name(member, source) != resource.name:
            return None
        if unit.hardware.defect:
            return Skip(unit.hardware.defect, reserved=True, warn=True)
        entry = selection.sharing(member, source)
        replicas = entry.replicas if entry else resource.shares
        config = self.config.for_resource(resource)
        return units.to_device(unit, resource.name, replicas, source.options, config)

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterable[str]:
        if self._driver.problem:
            yield "NVML is not working"  # The tracker has logged why.
        elif resource.name == resource.source.name:
            yield from selection.absent(resource.source.selector, [unit.detail for unit in units])
        yield from self._unmatched_sharing(resource, [unit.detail for unit in units], others)
        for gpu in () if units else pci.gpus(self.config.host.sys):
            if gpu.vendor == values.NVIDIA and gpu.driver != "nvidia":
                reason = pci.describe_unusable(gpu.address, gpu.driver)
                yield reason if pci.is_vfio(gpu.driver) else UnusableDevice(reason)

    def problem(self) -> str | None:
        return self._driver.problem or "NVML does not show it"

    def names(self, unit: Unit) -> Iterable[str | int | None]:
        return unit.address, unit.detail.gpu.device_id

    def sensors(self, unit: Unit) -> Callable[[], Readings]:
        health = self.config.health
        if self._xids.ignores_all:  # The driver asks for a recovery because of an XID.
            health = health._replace(disabled=health.disabled | {"recovery"})
        return Sensors(unit.detail, self._driver, self.config.host.sys, health).read

    def describe(self, unit: Unit) -> Facts:
        return facts.describe(unit.detail)

    def validate_request(self, resource: Resource, ids: Sequence[str]) -> None:
        shared = any("::" in each for each in ids)
        if shared and len(ids) > 1 and resource.source.options.fail_requests_greater_than_one:
            raise Error(f"it asks for {len(ids)} shares, and failRequestsGreaterThanOne allows one")

    def edits(self, resource: Resource, items: Sequence[Item]) -> ContainerEdits | None:
        if units.passes_nodes(resource.source.options, self.config.for_resource(resource)):
            return units.control_nodes(self._dev(), self.config.host)
        return None

    def labels(self, present: Sequence[Item]) -> Mapping[str, str]:
        return facts.labels(present, self.config.host)

    def usage(self, processes: Iterable[tuple[int, Container]]) -> Iterable[Use]:
        return self._meter.read(
            self._tracker.gpus.values() if self._tracker else (), dict(processes)
        )

    def _unmatched_sharing(
        self, resource: Resource, members: Sequence[Member], others: Iterable[Resource]
    ) -> Iterable[str]:
        source: Request = resource.source
        wanted = [member for member in members if self._wants(member, source)]
        # Only the first GPU's resource says it, since the configured one may be empty and unshown.
        if not wanted or selection.resource_name(wanted[0], source) != resource.name:
            return
        # The file applies to every NVIDIA resource, so an entry may be meant for another.
        in_use = {
            selection.unshared_name(member, other.source)
            for other in others
            for member in members
            if self._wants(member, other.source)
        }
        for entry in source.options.sharing:
            named = [m for m in wanted if selection.unshared_name(m, source) == entry.name]
            if named or entry.name not in in_use:
                yield from selection.unmatched(entry, named)

    def validate(self, resource: Resource) -> None:
        now: Options = resource.source.options
        if now.nvidia_driver_root != self._at_start.nvidia_driver_root:
            raise Error("nvidiaDriverRoot cannot change while fastdp runs: restart it")
        if now.sharing and self.config.dra_driver(resource):
            raise Error("sharing.timeSlicing does not go with --dra: use --share-mode")
        if resource.shares > selection.MAX_REPLICAS:
            limit = f"NVIDIA GPUs take at most {selection.MAX_REPLICAS}"
            raise Error(f"{resource.shares_origin} {resource.shares}: {limit}")

    def _wants(self, member: Member, source: Request) -> bool:
        return selection.matches(member, source.selector) and not selection.objection(
            member, source.options.mig_strategy, self.config.defaults
        )

    def _dev(self) -> units.DevFolder:
        return units.DevFolder.find(self.config.host, self._at_start.nvidia_driver_root)

    @cached_property
    def _meter(self) -> "Meter":
        from fastdp.kinds.nvml.usage import Meter

        return Meter(self._driver)


def _read_options(config: Config) -> Options:
    if path := config.nvidia.file:
        from fastdp.kinds.nvml import configfile
        from fastdp.parsing import document

        return configfile.parse(document.read(path), path, config.nvidia.flags)[0]
    return Options(**options.given(config.nvidia.flags))
