"""Every device and what became of it, as plain records for `fastdp list`."""

from collections.abc import Mapping

from fastdp.daemon.advice import warnings
from fastdp.daemon.unserved import unserved
from fastdp.health.cordons import Cordons
from fastdp.host import Host
from fastdp.inventory.kind import Item
from fastdp.inventory.missing import missing_devices
from fastdp.inventory.placement import Skipped, as_seen_by, reached_by
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Fault, Faults, explain
from fastdp.observe.view import Record, fault_record
from fastdp.settings import Config


def describe(config: Config, snapshot: Snapshot, *, knows_health: bool) -> Record:
    cordons = {} if "cordon" in config.health.disabled else Cordons(config.state_dir).read()
    placement = snapshot.placement
    faults = {i.unit.key: snapshot.faults_of(i) for i in placement.items if knows_health}
    return {
        "devices": [_record(entry, cordons, faults, config.host) for entry in placement.entries],
        "shortfalls": [
            {"resource": each.resource, "empty": each.is_empty, "reasons": each.reasons}
            for each in missing_devices(placement)
        ],
        "unserved": [each._asdict() for each in unserved(snapshot, config.host)],
        "warnings": warnings(config, placement),
    }


def _record(
    entry: Item | Skipped, cordons: Mapping[str, Fault], faults: Faults, host: Host
) -> Record:
    unit, resource = entry.unit, entry.resource if isinstance(entry, Item) else None
    facts = entry.facts() if isinstance(entry, Item) else entry.kind.describe(unit)
    names = sorted(reached_by(unit, resource) & cordons.keys())
    return {
        "name": unit.name,
        "address": unit.address,
        "vendor": _hex(facts.vendor),
        "device_id": _hex(facts.device_id),
        "model": facts.model,
        "driver": facts.driver,
        "vram_bytes": facts.memory,
        "nodes": list(map(host.reported_path, unit.nodes)),
        "numa_node": facts.numa_node,
        "resource": resource and resource.name,
        "skipped": entry.reason if isinstance(entry, Skipped) else None,
        "cordon": explain(as_seen_by(unit, name, cordons[name]) for name in names) or None,
        "faults": list(map(fault_record, faults[unit.key])) if unit.key in faults else None,
    }


def _hex(number: int | None) -> str | None:
    return None if number is None else f"0x{number:04x}"
