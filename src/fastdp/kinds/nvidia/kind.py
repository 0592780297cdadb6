"""NVIDIA GPUs as a Kind. Parts that only some flags need are imported when first used."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from fastdp.host import pci
from fastdp.inventory import capabilities as can
from fastdp.inventory.kind import HardwareKind, Item, Reporter, is_shareable
from fastdp.inventory.unit import Facts, Skip, Unit, UnusableDevice
from fastdp.inventory.verdicts import Readings
from fastdp.kinds.nvidia import facts, reply, roots, selection, units, xids
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.records import ENFORCED, PAUSED, Access, Member
from fastdp.kinds.nvidia.selection import Request
from fastdp.kinds.nvidia.sensors import Bus
from fastdp.kinds.nvidia.setups import Setups
from fastdp.kinds.nvidia.tracker import Tracker
from fastdp.model import Container, ContainerEdits, Device, Error, Fault, Use, combine
from fastdp.nvml.records import Failure
from fastdp.parsing import values
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.kinds.nvidia.mps.clients import Client
    from fastdp.kinds.nvidia.reset import Resetter
    from fastdp.kinds.nvidia.usage import Meter
    from fastdp.parsing.document import Value
    from fastdp.telemetry import Telemetry

log = logging.getLogger(__name__)


class Nvidia(
    HardwareKind,
    can.AddsResources,
    can.AddsEdits,
    can.ValidatesRequests,
    can.MakesFiles,
    can.HasSensors,
    can.HasTelemetry,
    can.ReviewsFaults,
    can.HoldsDriver,
    can.Repairs,
    can.LabelsNode,
    can.MeasuresUsage,
    Setups,
):
    options, vendor = ("shares", "memory"), values.NVIDIA
    cures, helpers = ("reset", "bus-reset"), ("nvidia-persistenced", "nv-fabricmanager")

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._first_options, self._xids = Options(), xids.Filter()
        self._tracker: Tracker | None = None
        self._scan_problem: str | None = None

    @staticmethod
    def parse(value: "Value", config: Config) -> Request:
        return selection.request(selection.parse(value), config.nvidia.flags)

    def batches(self, resources: Sequence[Resource]) -> Iterable[tuple[Resource, ...]]:
        """All of its resources have the same options, which say where the driver is."""
        if resources:
            self._first_options = resources[0].source.options
        return [()]

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        from fastdp.kinds.nvidia.driver import Driver

        options, host = self._first_options, self.config.host
        if roots.can_skip_nvml(self.config, options):
            return []
        driver = Driver(self.config, spec=None)
        look = driver.look(options)
        driver.session.close()
        if look.problem and options.fail_on_init_error:
            raise Error(look.problem)
        if problem := look.problem:
            self._scan_problem = problem
            log.warning("%s", problem)
        return list(units.to_units(look.cards, look.access, host))

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        if self._tracker:  # It was made for an edit that was then refused.
            self._tracker.stop()
        self._tracker = Tracker(self.config, self._first_options, self._xids, to)
        return self._tracker

    def expand(
        self, resource: Resource, units: Sequence[Unit], earlier: Resource | None
    ) -> list[Resource]:
        """Adds a resource for each new name of a sharing entry, and for each MIG profile."""
        options: Options = resource.source.options
        # NVIDIA's plugin leaves slices out by default, and its DRA driver offers them.
        usual = "mixed" if self.config.dra_driver(resource) else "none"
        strategy = options.mig_strategy or usual
        if strategy == "dynamic" and not self.config.dra_driver(resource):
            strategy = "mixed"  # Only DRA can ask for a slice that does not exist.
        options = options._replace(mig_strategy=strategy)
        source = resource.source._replace(name=resource.name, options=options)
        members = sorted((unit.detail for unit in units), key=lambda member: member.card.number)
        wanted = [member for member in members if self._wants(member, source)]
        source = selection.pin_counts(source, wanted, earlier and earlier.source)
        added = {selection.resource_name(member, source) for member in wanted} - {resource.name}
        policy = resource.policy
        if not policy and (source.options.sharing or resource.shares > 1):
            policy = source.options.shared_devices_allocation_policy
        if options.uses_mps and not options.fail_requests_greater_than_one:
            policy = "packed"  # A container's shares must be of one GPU.
        first = replace(resource, source=source, policy=policy)
        return [first, *(replace(first, name=n) for n in sorted(added))]

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        member, source = unit.detail, resource.source
        if not selection.matches(member, source.selector):
            return None
        if skip := selection.objection(member, source, self.config.defaults):
            return skip
        if selection.resource_name(member, source) != resource.name:
            return None
        if reason := selection.against_mps(member, source):
            return Skip(reason, reserved=True, warn=True)
        if unit.hardware.defect:
            return Skip(unit.hardware.defect, reserved=True, warn=True)
        entry = selection.sharing(member, source)
        replicas = entry.replicas if entry else resource.shares
        config = self.config.for_resource(resource)
        device = reply.to_device(member, resource.name, replicas, source.options, config)
        if isinstance(device, Device) and (client := _mps_client(member, source)):
            edits = combine([device, client.edits()])
            return replace(device, mounts=edits.mounts, env=edits.env)
        return device

    def setup(self, unit: Unit, resource: Resource) -> str:
        if client := _mps_client(unit.detail, resource.source):
            return client.daemon.pipe
        is_enforced = "mps" in self.config.enforce.means and self.config.dra_driver(resource)
        return ENFORCED if is_enforced and unit.address and is_shareable(unit) else ""

    def may_own(self, unit: Unit) -> bool:
        is_by_path = any(path.startswith("/dev/nvidia") for path in unit.paths())
        return is_by_path or unit.hardware.driver == "nvidia"

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterable[str]:
        if self._problem():
            yield "NVML is not working"  # The tracker has logged why.
        elif resource.name == resource.source.name:
            yield from selection.absent(resource.source.selector, [unit.detail for unit in units])
        for member in (unit.detail for unit in units if not unit.detail.slice):
            is_its = selection.resource_name(member, resource.source) == resource.name
            if member.card.why_whole and is_its and self._wants(member, resource.source):
                yield f"{member.gpu.node} has no slices on demand: {member.card.why_whole}"
        yield from self._unmatched_sharing(resource, [unit.detail for unit in units], others)
        for gpu in () if units else pci.gpus(self.config.host.sys):
            if gpu.vendor == values.NVIDIA and gpu.driver != "nvidia":
                reason = pci.describe_unusable(gpu.address, gpu.driver)
                yield reason if pci.is_vfio(gpu.driver) else UnusableDevice(reason)

    def problem(self) -> str | None:
        return self._problem() or "NVML does not show it"

    def names(self, unit: Unit) -> Iterable[str | int | None]:
        return selection.names(unit.detail)

    def excluded(self, resource: Resource) -> Iterable[str | int]:
        source: Request = resource.source
        return source.selector.exclude if resource.name == source.name else ()

    def warnings(self, unit: Unit) -> Iterable[str]:
        member: Member = unit.detail
        return () if member.slice else member.card.warnings

    def is_current(self, unit: Unit) -> bool:
        binding = roots.bindings(self.config.host).get(unit.detail.gpu.address, ())
        return binding == unit.hardware.binding

    def sensors(self, unit: Unit) -> Callable[[], Readings] | None:
        """The tracker brings NVML's readings. A GPU's faults reach its slices anyway."""
        is_checked = unit.address and "bus" not in self.config.health.disabled
        return Bus(self.config.host.sys + unit.detail.card.devpath).read if is_checked else None

    def telemetry(self, unit: Unit) -> Callable[[], "Telemetry"]:
        from fastdp.telemetry import Telemetry

        def read() -> Telemetry:
            if pci.is_asleep(self.config.host.sys + unit.detail.card.devpath):
                return Telemetry(suspended=True)
            if not (self._tracker and (nvml := self._tracker.driver.session.current)):
                raise Error("NVML is closed")
            try:
                reading: Telemetry = nvml.call("telemetry", unit.key).answer()
            except Failure as failure:
                raise Error(str(failure)) from None
            return reading

        return read

    def review(self, fault: Fault) -> Fault | None:
        return self._xids.review(fault)

    def pause(self) -> bool:
        if not (self._tracker and self._tracker.has_driver):
            return False
        self._tracker.pause()
        return True

    def resume(self) -> bool:
        return bool(self._tracker and self._tracker.has_driver and self._tracker.resume())

    def reach(self, unit: Unit, units: Sequence[Unit]) -> set[str]:
        if self._tracker and self._tracker.driver.session.is_paused:
            raise Error(f"NVIDIA's driver is {PAUSED}")
        cards = self._resetter.group(unit, units)
        return {name for card in cards for name in (card.gpu.uuid, str(card.gpu.address))}

    def settings(self, unit: Unit, units: Sequence[Unit]) -> dict[str, str]:
        return self._resetter.settings(self._resetter.group(unit, units))

    def repair(self, settings: Mapping[str, str], cure: str) -> None:
        self._resetter.reset(settings, cure)

    def restore(self, settings: Mapping[str, str]) -> None:
        self._resetter.restore(settings)

    def make_files(self, resource: str, units: Sequence[Unit]) -> None:
        tracker, members = self._tracker, [unit.detail for unit in units]
        access = members[0].access if members else Access()
        if tracker and access.has_spec and reply.uses_cdi(tracker.options, access):
            for member in (each for each in members if each.uuid in access.lacks):
                raise Error(access.lacks[member.uuid])
            tracker.spec.restore()

    def describe(self, unit: Unit) -> Facts:
        return facts.describe(unit.detail)

    def validate_request(self, resource: Resource, ids: Sequence[str]) -> None:
        shared = any("::" in each for each in ids)
        if shared and len(ids) > 1 and resource.source.options.fail_requests_greater_than_one:
            raise Error(f"it asks for {len(ids)} shares, and failRequestsGreaterThanOne allows one")
        gpus = {each.partition("::")[0] for each in ids}
        if shared and len(gpus) > 1 and resource.source.options.uses_mps:
            raise Error(
                f"its shares are of {len(gpus)} GPUs, and MPS can give a container only one"
            )

    def edits(self, resource: Resource, items: Sequence[Item]) -> ContainerEdits | None:
        config = self.config.for_resource(resource)
        return reply.common(resource.source.options, items[0].unit.detail.access, config)

    def labels(
        self, present: Sequence[Item], units: Sequence[Unit], resources: Sequence[Resource]
    ) -> Mapping[str, str]:
        from fastdp.kinds.nvidia.labels import labels

        def is_asked_for(member: Member) -> bool:
            selectors = (each.source.selector for each in resources)
            return any(
                selection.matches(member, each) and not each.exclude & selection.names(member)
                for each in selectors
            )

        # What comes and goes with claims would only make the labels flicker.
        present = [item for item in present if not item.unit.detail.is_on_demand]
        offered = {item.unit.detail.gpu.uuid for item in present}
        whole = [
            member
            for member in (unit.detail for unit in units if not unit.detail.slice)
            if member.uuid in offered or (member.gpu.mig_enabled and is_asked_for(member))
        ]
        strategy = resources[0].source.options.mig_strategy if resources else ""
        return labels(present, whole, strategy, self.config.host)

    def usage(self, processes: Iterable[tuple[int, Container]]) -> Iterable[Use]:
        tracker = self._tracker
        if tracker and tracker.has_driver and (nvml := tracker.driver.session.current):
            return self._meter.read(nvml, tracker.last.cards, dict(processes))
        return ()

    def _problem(self) -> str | None:
        return self._tracker.last.problem if self._tracker else self._scan_problem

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
        if now.sharing and self.config.dra_driver(resource):
            key, instead = ("mps", " --enforce mps") if now.uses_mps else ("timeSlicing", "")
            raise Error(f"sharing.{key} does not go with --dra: use --share-mode{instead}")
        if now.mig_strategy == "dynamic" and not self.config.dra:
            raise Error("--mig-strategy dynamic needs --dra")
        if resource.shares > selection.MAX_REPLICAS:
            limit = f"NVIDIA GPUs take at most {selection.MAX_REPLICAS}"
            raise Error(f"{resource.shares_origin} {resource.shares}: {limit}")

    def _wants(self, member: Member, source: Request) -> bool:
        return selection.matches(member, source.selector) and not selection.objection(
            member, source, self.config.defaults
        )

    @property
    def _resetter(self) -> "Resetter":
        from fastdp.kinds.nvidia.reset import Resetter

        if not (tracker := self._tracker):
            raise Error("no resource has NVIDIA's GPUs")
        return Resetter(roots.driver_root(self.config.host, tracker.options), tracker.let_go)

    @cached_property
    def _meter(self) -> "Meter":
        from fastdp.kinds.nvidia.usage import Meter

        return Meter()


def _mps_client(member: Member, source: Request) -> "Client | None":
    if not (source.options.uses_mps and (entry := selection.sharing(member, source))):
        return None
    from fastdp.kinds.nvidia.mps.clients import of_replicas

    return of_replicas(member.gpu, entry.replicas, source.options.mps_root)
