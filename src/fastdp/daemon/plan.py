"""Turns all that has been observed into a snapshot. Pure functions.

The daemon and every command that looks at devices go through `plan`, so they always agree.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from fastdp.allocations import withhold
from fastdp.allocations.gate import SETTLE
from fastdp.allocations.reading import Claims, Reading, holders_of
from fastdp.allocations.resolve import Resolver
from fastdp.inventory import limits
from fastdp.inventory.capabilities import AddsResources
from fastdp.inventory.placement import NOTHING, Found, Placement, place
from fastdp.inventory.scan import Scan
from fastdp.inventory.snapshot import Reservation, Snapshot
from fastdp.inventory.terms import Allocation, Terms, is_driver
from fastdp.model import Device, Error, Fault, Faults
from fastdp.parsing.names import check_resource_name, slug
from fastdp.settings import Resource

BYSTANDER = "fastdp/none"
"""An empty resource. Only a device list makes the kubelet write down that a pod has ended."""


class Observed(NamedTuple):
    configured: Sequence[Resource] = ()
    scans: Sequence[Scan] = ()
    causes: Mapping[str, Faults] = {}
    reading: Reading = Reading()
    claims: Claims = Claims()
    grants: Sequence[Allocation] = ()  # Those that the reading may lack.
    existing: Set[str] = frozenset()  # The held nodes that exist.
    leaving: Set[tuple[str, str]] = frozenset()  # Resource and ID, of pods about to be evicted.
    boot_id: str = ""
    unix_time: float = 0
    time: float = 0  # By the monotonic clock.


def plan(observed: Observed, earlier: Snapshot = Snapshot()) -> Snapshot:  # noqa: B008
    found = [(scan.kind, scan.units) for scan in observed.scans]
    pending = frozenset(scan.kind.name for scan in observed.scans if scan.is_pending)
    resources = _expand(found, observed.configured, earlier.placement)
    placement = place(found, resources, earlier.placement, pending)
    reading, grants = observed.reading, observed.grants
    ours = {*placement.by_resource, *(terms.plugin for terms in earlier.reservations)}
    ours.update(name for name in reading.lists or () if slug(name) in reading.peers.serving)
    cordons = observed.causes.get("cordon", {}).keys()
    resolver = Resolver(placement, reading, ours, cordons, observed.boot_id)
    holders = holders_of(reading, observed.claims)
    allocations = [*resolver.resolve(holders, earlier.every_allocation(), grants), *grants]
    reservations = _reserve(observed, earlier, placement, resolver, ours)
    withheld = withhold.withhold(placement, allocations, reservations, reading)
    for item in placement.offers:
        if item.unit.key not in withheld:
            reservations[item.terms] = Reservation(math.inf)
    by_key = defaultdict(list)
    for each in allocations:
        is_adrift = withhold.has_lost_its_gpu(each, placement)
        by_key[each.terms.device if is_adrift else each.terms.key].append(each)
    snapshot = Snapshot(
        placement,
        allocations=dict(by_key),
        reservations=reservations,
        withheld=withheld,
        knows_pods=not reading.pods_problem,
        failed=frozenset(scan.kind.name for scan in observed.scans if scan.has_failed),
    ).with_causes(_causes(observed, placement, earlier.causes.get("device", {})))
    return _with_plugins(snapshot, observed, earlier)


def validate(found: Found, configured: Sequence[Resource]) -> None:
    """Raises Error if the resources cannot be served, as with more shares than a list holds."""
    resources = _expand(found, configured, strict=True)
    for each in resources:
        check_resource_name(each.name)
    kinds = {kind.name: kind for kind, _ in found}
    drivers = {each.name: kinds[each.kind].config.dra_driver(each) for each in resources}
    shared = [each for each in resources if kinds[each.kind].is_hardware and each.shares > 1]
    if not shared:
        return
    # A trial with one share each counts the devices without making millions of IDs.
    trial = place(found, [replace(r, shares=1) if r in shared else r for r in resources])
    # The fullest resource comes first, since it decides the count that fits.
    for resource in sorted(shared, key=lambda each: -len(trial.by_resource[each.name])):
        devices = [item.device for item in trial.by_resource[resource.name]]
        try:
            if drivers[resource.name]:
                raise Error("with --dra, use --share-mode")
            limits.check_shares(devices or [Device("card0")], resource.shares)
        except Error as error:
            raise Error(f"{resource.shares_origin} {resource.shares}: {error}") from None


def _expand(
    found: Found,
    configured: Sequence[Resource],
    earlier: Placement = NOTHING,
    *,
    strict: bool = False,
) -> list[Resource]:
    """The configured resources, and those that the kinds add. Of two with one name, the first."""
    kinds = {kind.name: (kind, units) for kind, units in found}
    resources: dict[str, Resource] = {}
    for resource in configured:
        kind, units = kinds[resource.kind]
        if strict:
            kind.validate(resource)
        last = next((each for each in earlier.resources if each.name == resource.name), None)
        adds = kind.expand(resource, units, last) if isinstance(kind, AddsResources) else None
        for each in adds or [resource]:
            if resources.setdefault(each.name, each) is not each and strict:
                raise Error(f"two resources would both be offered as {each.name}")
    return list(resources.values())


def _causes(observed: Observed, placement: Placement, known: Faults) -> dict[str, Faults]:
    """Adds the faults that scans and devices state themselves."""
    own = {}
    for item in placement.items:
        if item.device.fault:
            new = (Fault("source", str(item.device.fault), observed.unix_time),)
            old = known.get(item.unit.key, new)
            own[item.unit.key] = old if old[0].reason == new[0].reason else new
    lost = {key: faults for scan in observed.scans for key, faults in scan.lost.items()}
    return {**observed.causes, "scan": lost, "device": own}


def _reserve(
    observed: Observed,
    earlier: Snapshot,
    placement: Placement,
    resolver: Resolver,
    ours: Set[str],
) -> dict[Terms, Reservation]:
    """The fence: terms stay reserved until a sound reading begins after their last grant."""
    reading, reserved = observed.reading, {}
    for terms, (until, _) in earlier.reservations.items():
        if until == math.inf:  # Our own grants are known, but slices take a moment to withdraw.
            until = observed.time + SETTLE * terms.is_dra
        is_doubtful = observed.claims.problem if terms.is_dra else reading.checkpoint_problem
        if is_doubtful or reading.began <= until:
            reserved[terms] = Reservation(until)
    # Whoever had our names before this start may be granting until we have registered.
    was_pending = earlier.placement.pending
    for name in ours if reading.is_first or was_pending else ():
        if slug(name) not in reading.peers.serving:
            began = observed.time if was_pending else reading.began
            reserved |= dict.fromkeys(resolver.terms_of_list(name), Reservation(began + SETTLE))
    elsewhere = _offered_elsewhere(reading, placement, resolver)
    return reserved | dict.fromkeys(elsewhere, Reservation(reading.began + SETTLE, True))


def _offered_elsewhere(
    reading: Reading, placement: Placement, resolver: Resolver
) -> Iterator[Terms]:
    yield from reading.peers.offered
    if not (silent := reading.peers.silent):
        return
    for name in reading.lists or ():
        if slug(name) in silent:
            yield from resolver.terms_of_list(name)
    # Nothing here shows a silent driver's slices. It may have all that 0.2.0 gave its name.
    for item in placement.offers:
        dra = item.kind.config.dra
        for driver in (item.resource.name.partition("/")[0], dra and dra.driver):
            if driver and slug(driver) in silent and slug(item.terms.plugin) not in silent:
                yield item.terms._replace(plugin=driver, naming="")


def _with_plugins(snapshot: Snapshot, observed: Observed, last: Snapshot) -> Snapshot:
    """An earlier name or API is served while a pod holds it, unless another instance serves it."""
    placement, serving = snapshot.placement, observed.reading.peers.serving
    earlier = {terms.plugin for terms in snapshot.reservations if terms.is_dra}
    earlier.update(each.plugin for each in observed.claims.holders)
    earlier.update(each.terms.plugin for each in snapshot.every_allocation() if each.is_ours)
    served = {*placement.plugins, *(name for name in earlier if slug(name) not in serving)}
    lists = withhold.lists(snapshot, served, observed.existing, observed.leaving, observed.boot_id)
    waits = [snapshot.withheld.get(i.unit.key) for i in placement.offers if i.terms.is_dra]
    blockers = (each for wait in waits if wait for each in wait.allocations)
    if not any(lists.values()) and not all(each.is_ours for each in blockers):
        lists[BYSTANDER] = ()
    drivers = frozenset(name for name in served if is_driver(name))
    if placement.pending:  # A name that we took without all its devices would fail their pods.
        late = (pair for pair in placement.resources.items() if pair[1].name in placement.pending)
        ready = set(filter(placement.of_plugin, placement.plugins))
        ready -= {kind.config.plugin(resource, kind.vendor) for resource, kind in late}
        ready.update(last.lists, last.drivers)
        lists, drivers = {name: lists[name] for name in lists if name in ready}, drivers & ready
    return snapshot._replace(lists=lists, drivers=drivers)
