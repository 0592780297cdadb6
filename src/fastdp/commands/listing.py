"""`fastdp list`: every device on the node, and what the flags would do with it."""

import json
from typing import Any

from fastdp.config import Config, Host, Resource
from fastdp.devscan import Card, Tree
from fastdp.health.cordons import Cordons
from fastdp.sources.facts import Facts
from fastdp.sources.survey import Placement, check_shares, survey
from fastdp.text import gibibytes, table

_HEADINGS = ("NAME", "ADDRESS", "MODEL", "DRIVER", "NODES", "NUMA", "VRAM", "RESOURCE")


def run(config: Config, as_json: bool) -> None:
    resources, host = config.resources, config.host
    if config.file:
        from fastdp.config import file

        resources = file.resources(file.read(config.file), config.file, config)
    facts = Facts(host)
    placements = survey(resources, Tree(host.sys, host.dev).scan(), host)
    check_shares(resources, placements, dra=bool(config.dra))
    records = [_record(placement, host, facts) for placement in placements]
    cordons = Cordons(config.state_dir).read() if "cordon" in config.health.checks else {}
    for record in records:
        record["cordon"] = (
            cordons[record["address"]].reason if record["address"] in cordons else None
        )
    if as_json:
        print(json.dumps({"devices": records}, indent=2))
    elif records:
        print(table([_HEADINGS, *map(_row, records)]))
    else:
        print(f"No devices: {host.sys}/class/drm has no card, and no resource found anything else.")


def _record(placement: Placement, host: Host, facts: Facts) -> dict[str, Any]:
    device, placed = placement
    resource = placed if isinstance(placed, Resource) else None
    record: dict[str, Any] = {"name": device.name}
    record |= dict.fromkeys(("address", "vendor", "device_id", "model", "driver", "vram_bytes"))
    if isinstance(device, Card):
        nodes = [host.said(f"/dev/{device.folder}/{node.name}") for node in device.nodes]
        record |= {
            "address": device.address,
            "vendor": _hex(device.vendor),
            "device_id": _hex(device.device_id),
            "model": facts.model(device),
            "driver": device.driver,
            "vram_bytes": facts.vram(device) or (resource and resource.memory),
        }
    else:
        nodes = [node.host_path for node in device.nodes]
    return record | {
        "nodes": nodes,
        "numa_node": device.numa_node,
        "resource": resource and resource.name,
        "skipped": None if resource else placed,
    }


def _hex(number: int | None) -> str | None:
    return None if number is None else f"0x{number:04x}"


def _row(record: dict[str, Any]) -> tuple[object, ...]:
    vram, place = record["vram_bytes"], record["resource"] or f"skipped: {record['skipped']}"
    return (
        record["name"].partition("+")[0] if record["nodes"] else record["name"],
        record["address"],
        record["model"] or (record["device_id"] and f"{record['vendor']}:{record['device_id']}"),
        record["driver"],
        ",".join(node.rpartition("/")[2] for node in record["nodes"]) or None,
        record["numa_node"],
        gibibytes(vram) if vram else record["address"] and "unknown",
        f"{place} ({record['cordon']})" if record["cordon"] else place,
    )
