"""`kubectl fastdp describe`."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from fastdp.kubectl import gpus
from fastdp.kubectl.client import Client, Refused, path_of
from fastdp.kubectl.fleet import Fleet
from fastdp.kubectl.gpus import Gpu
from fastdp.kubectl.options import Options
from fastdp.kubectl.output import Table, age, dump, say, warn
from fastdp.runtime.text import gibibytes, iso_time


class _Entry(NamedTuple):
    time: float
    text: str


def describe(client: Client, given: Options) -> None:
    fleet = Fleet.reporting(client, names=[given.node])
    node = fleet.nodes[given.node]
    gpu, now = gpus.named(fleet, node, given.device), client.now()
    history, notices = _history(client, gpu), node.report.notices if node.report else ()
    if given.output:
        entries = [{"time": iso_time(time), "text": text} for time, text in history]
        dump(gpu.record(now) | {"history": entries, "notices": list(notices)}, given.output)
        return
    device, idlers = gpu.device, gpu.idlers
    say(*(f"{name + ':':<11}{value}" for name, value in _fields(gpu) if value))
    faults = [
        (each.check, age(now - each.since) if each.since else "", each.cure, each.reason)
        for each in device.faults
    ]
    holders = [
        (each.pod, f"{each.share:.0%}", age(now - each.idle_since) if each in idlers else "")
        for each in device.holders
    ]
    for title, headings, rows in (
        ("Faults", ("CHECK", "AGE", "CURE", "REASON"), faults),
        ("Holders", ("POD", "SHARE", "IDLE"), holders),
        ("History", ("AGE", "WHAT"), [(age(now - time), text) for time, text in history]),
    ):
        say(f"{title}:" if rows else f"{title + ':':<11}<none>")
        Table(headings).add(rows, indent="  ")
    if notices:
        say("Notices of its node:", *(f"  {each}" for each in notices))


def _fields(gpu: Gpu) -> Iterator[tuple[str, str]]:
    device, healing = gpu.device, gpu.device.healing
    yield from (("Node", gpu.node), ("Device", device.name), ("Address", device.address))
    yield "Part of", device.parent
    yield from (("Model", device.model), ("Resource", device.resource), ("Driver", device.driver))
    yield "Memory", gibibytes(int(device.memory)) if device.memory else ""
    is_in_faults = device.faults and gpu.health != "Unknown"
    yield "Health", gpu.health if is_in_faults or not gpu.reason else f"{gpu.health}: {gpu.reason}"
    yield "Healing", f"{healing.state}{healing.note and ': '}{healing.note}" if healing else ""


def _history(client: Client, gpu: Gpu) -> list[_Entry]:
    """Events last for an hour by default, and healing's own record for a day."""
    device = gpu.device
    entries = [_Entry(*each) for each in device.healing.history] if device.healing else []
    told = {text for _, text in entries}
    events = [each for each in _events(client, gpu) if each.text not in told]
    # The report knows of a fault whose Event has expired.
    earliest = min((time for time, _ in (*entries, *events)), default=float("inf"))
    entries += (
        _Entry(time, f"the check {check} began to fail")
        for check, time in device.last_faults.items()
        if time < earliest - 60 and check not in ("cordon", "heal")
    )
    return sorted([*entries, *events], key=lambda each: each.time)


def _events(client: Client, gpu: Gpu) -> Iterator[_Entry]:
    """Its name may have been another when they were written, but not its address."""
    name, address = re.escape(gpu.device.name), re.escape(gpu.device.address)
    subject = re.compile((rf"\S+ \({address}\)" if address else name) + r"(: | of \S+ )(.*)")
    about = f"source=fastdp,involvedObject.kind=Node,involvedObject.name={gpu.node}"
    try:
        events = list(client.items(path_of("events", namespace="default"), fieldSelector=about))
    except Refused as error:
        warn(f"{error}, so the history is incomplete")
        return
    for event in events:
        if (found := subject.match(event.get("message", ""))) and event.get("lastTimestamp"):
            text = found[2] if found[1] == ": " else f"it {found[2]}"
            times = f" ({event['count']} times)" if event.get("count", 1) > 1 else ""
            yield _Entry(datetime.fromisoformat(event["lastTimestamp"]).timestamp(), text + times)
