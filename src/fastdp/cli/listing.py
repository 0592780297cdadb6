"""`fastdp list`: every device on the node, and what the daemon or the flags do with it."""

import contextlib
import json
import sys
from typing import Any

from fastdp.inventory.missing import MissingDevices
from fastdp.model import Error, Unserved
from fastdp.observe.control import call_daemons
from fastdp.runtime.text import gibibytes, one_line, table
from fastdp.settings import Config

Record = dict[str, Any]

_HEADINGS = ("NAME", "ADDRESS", "MODEL", "DRIVER", "NODES", "NUMA", "VRAM", "RESOURCE")


def run(config: Config, *, as_json: bool, has_flags: bool) -> None:
    """With flags it shows what they would do. Without, it shows what a running daemon does."""
    running = _ask(config.state_dir)
    listing = running if running and not has_flags else _survey(config, running)
    for text in listing["warnings"]:
        print(one_line(f"fastdp: warning: {text}"), file=sys.stderr)
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    devices = listing["devices"]
    print(table([_HEADINGS, *map(_row, devices)]) if devices else "No devices.")
    lacking = [
        MissingDevices(s["resource"], s["empty"], s["reasons"]) for s in listing["shortfalls"]
    ]
    # The table has the reason for each GPU that is in it.
    shown = {device["address"] for device in devices}
    unserved = [Unserved(**gpu) for gpu in listing["unserved"] if gpu["address"] not in shown]
    if lacking or unserved:
        print("", *(one_line(str(each)) for each in (*lacking, *unserved)), sep="\n")


def _ask(state_dir: str) -> Record | None:
    answers = []
    with contextlib.suppress(Error):  # Anyone may list the devices, but only root may ask a daemon.
        answers = list(call_daemons(state_dir, "list"))
    devices: dict[object, Record] = {}
    for device in (each for answer in answers for each in answer["devices"]):
        if not devices.setdefault(_identity(device), device)["resource"]:
            devices[_identity(device)] = device  # Another daemon may serve what one skips.
    lacking = {each["resource"]: each for answer in answers for each in answer["shortfalls"]}
    unserved = {gpu["address"]: gpu for answer in answers for gpu in answer.get("unserved", ())}
    merged = {
        "devices": [*devices.values()],
        "shortfalls": [*lacking.values()],
        "unserved": [*unserved.values()],
        "warnings": sorted({text for answer in answers for text in answer.get("warnings", ())}),
    }
    return merged if answers else None


def _survey(config: Config, running: Record | None) -> Record:
    from fastdp.daemon import listing
    from fastdp.daemon.survey import survey

    found = listing.describe(config, survey(config), knows_health=False)
    faults = {_identity(each): each["faults"] for each in running["devices"]} if running else {}
    for device in found["devices"]:
        device["faults"] = faults.get(_identity(device))
    return found


def _identity(device: Record) -> object:
    return device["name"], device["address"]


def _row(record: Record) -> tuple[object, ...]:
    why = "; ".join(fault["reason"] for fault in record["faults"] or ()) or record["cordon"]
    vram, place = record["vram_bytes"], record["resource"] or f"skipped: {record['skipped']}"
    return (
        record["name"].partition("+")[0] if record["nodes"] else record["name"],
        record["address"],
        record["model"] or (record["device_id"] and f"{record['vendor']}:{record['device_id']}"),
        record["driver"],
        ",".join(node.rpartition("/")[2] for node in record["nodes"]) or None,
        record["numa_node"],
        gibibytes(vram) if vram else record["address"] and "unknown",
        f"{place} ({why})" if why else place,
    )
