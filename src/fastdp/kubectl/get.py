"""`kubectl fastdp get`."""

import gc
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fastdp.kubectl import gpus
from fastdp.kubectl.client import Client, Row
from fastdp.kubectl.fleet import Fleet, lacking
from fastdp.kubectl.gpus import HEALTHS, Gpu
from fastdp.kubectl.options import Options
from fastdp.kubectl.output import Table, age, count, dump, nothing, say, some, warn, word
from fastdp.model import Error
from fastdp.report import Device
from fastdp.runtime.text import gibibytes

_HEADINGS = "NODE", "DEVICE", "MODEL", "HEALTH", "USED", "HOLDERS", "HEALING"
_WIDE = "ADDRESS", "RESOURCE", "MEMORY"
_REVIEW = 10.0  # Seconds between looks for reports that have grown old.


def get(client: Client, given: Options) -> None:
    gc.disable()  # A fleet makes many objects and no garbage.
    fleet = Fleet.reporting(client, given.selector, given.nodes)
    _check(fleet, given)
    wide = _WIDE if given.output == "wide" else ()
    table = Table((*_HEADINGS, *wide, "REASON"), has_headings=not given.no_headers)
    if given.watch:
        gc.enable()
        _watch(client, given, fleet, table)
    every, now = list(gpus.of_fleet(fleet)), client.now()
    chosen = [gpu for gpu in every if _is_wanted(gpu, given)]
    if given.output in ("json", "yaml"):
        items = [gpu.record(now) for gpu in chosen]
        dump({"apiVersion": "fastdp/v1", "kind": "GpuList", "items": items}, given.output)
    elif chosen:
        table.add(_row(gpu, now, is_wide=bool(wide)) for gpu in chosen)
        if not given.no_headers:
            say("", _summary(fleet, every, now))
    else:
        has_summary = every and not given.no_headers
        nothing(f"No such GPUs. {_summary(fleet, every, now)}" if has_summary else "No GPUs found.")


def _check(fleet: Fleet, given: Options) -> None:
    reporting = [node for node in fleet.nodes.values() if node.report]
    if given.idle and (blind := lacking(reporting, "telemetry")):
        text = f"--idle needs the chart value telemetry.enabled (--telemetry) on {some(blind)}"
        if len(blind) == len(reporting):
            raise Error(text)
        warn(text)
    if short := [node.name for node in reporting if node.report and node.report.omitted]:
        warn(f"the report has no room for some devices of {some(short)}: run `fastdp status` there")


def _is_wanted(gpu: Gpu, given: Options) -> bool:
    prefix = given.namespace and f"{given.namespace}/"
    if prefix and not any(each.pod.startswith(prefix) for each in gpu.device.holders):
        return False
    return not (given.unhealthy or given.free or given.idle) or bool(
        (given.unhealthy and gpu.is_unhealthy)
        or (given.free and gpu.room)
        or (given.idle and gpu.idlers)
    )


def _row(gpu: Gpu, now: float, *, is_wide: bool) -> Sequence[str]:
    device, reason, is_known = gpu.device, gpu.reason, gpu.health != "Unknown"
    used = f"{device.used:g}" if is_known and device.used is not None else "?"
    pods, healing = [each.pod for each in device.holders], device.healing
    state = healing.state if healing and is_known else "in service"
    if idlers := gpu.idlers:
        longest = age(now - min(each.idle_since for each in idlers))
        idle = f"idle for {longest}: {gpu.hours_lost(now):.2f} GPU-hours lost"
        reason = f"{reason}; {idle}" if reason else idle
    memory = gibibytes(int(device.memory)) if is_wide and device.memory else ""
    return (
        *(gpu.node, device.name, word(device.model), gpu.health),
        f"{used}/{device.shares:g}" if device.name and device.resource else "",
        ",".join(pods if is_wide or len(pods) < 3 else [pods[0], f"+{len(pods) - 1}"]),
        word(state) + "(dry-run)" * gpu.is_dry_run if state != "in service" else "",
        *((device.address or device.parent, device.resource, memory) if is_wide else ()),
        reason,
    )


def _summary(fleet: Fleet, every: Sequence[Gpu], now: float) -> str:
    """Of every GPU on the chosen nodes, whatever the filters."""
    healths, nodes = Counter(gpu.health for gpu in every), len(list(fleet.served()))
    idle = [gpu for gpu in every if gpu.idlers]
    parts = [f"{healths[each]:,} {each.lower()}" for each in HEALTHS if healths[each]]
    uses = [f"{sum(gpu.room > 0 for gpu in every):,} free"]
    uses += [f"{len(idle):,} idle ({sum(g.hours_lost(now) for g in idle):,.2f} GPU-hours lost)"]
    noun = "GPU" if all(_is_whole_gpu(gpu.device) for gpu in every) else "device"
    text = f"{count(len(every), noun)} on {count(nodes, 'node')}"
    text += f": {', '.join(parts)}; {', '.join(uses[: 1 + bool(idle)])}."
    others = len(fleet.nodes) - nodes
    return text + (f" No report from {count(others, 'other node')}." if others else "")


def _is_whole_gpu(device: Device) -> bool:
    """One that is missing or has no name is taken for one."""
    is_gpu = device.address or device.model or device.missing or not device.name
    return bool(is_gpu) and not device.parent


def _watch(client: Client, given: Options, fleet: Fleet, table: Table) -> None:
    shown: dict[str, dict[object, Gpu]] = {}  # By node, the GPUs that pass the filters.
    while True:
        for names in _changes(client, fleet, shown):
            changed = [gpu for name in names for gpu in _news(fleet, name, given, shown)]
            now, is_wide = client.now(), given.output == "wide"
            if given.output in ("json", "yaml"):
                for gpu in changed:
                    dump(gpu.record(now), given.output, is_one_of_many=True)
            else:
                table.add(_row(gpu, now, is_wide=is_wide) for gpu in changed)
        time.sleep(1)
        fleet = Fleet(client, given.selector, given.nodes)


def _news(
    fleet: Fleet, name: str, given: Options, shown: dict[str, dict[object, Gpu]]
) -> Iterator[Gpu]:
    """One that stops passing the filters is shown once more, so that its recovery is seen."""
    node = fleet.nodes.get(name)
    now = gpus.of_node(fleet, node) if node and fleet.is_served(node) else []
    old, new = shown.get(name, {}), {(g.device.name, g.device.address): g for g in now}
    shown[name] = {key: gpu for key, gpu in new.items() if _is_wanted(gpu, given)}
    for key, gpu in new.items():
        last = old.get(key)
        if last.record(0) != gpu.record(0) if last else key in shown[name]:
            yield gpu
    for gpu in (gpu for key, gpu in old.items() if key not in new):
        device = Device(gpu.device.name, address=gpu.device.address, model=gpu.device.model)
        yield Gpu(name, device, "Gone", "it is no longer reported")


def _changes(client: Client, fleet: Fleet, shown: Iterable[str]) -> Iterator[Iterable[str]]:
    """The names of the nodes to look at again, until a watch ends or another is needed."""
    news: queue.SimpleQueue[tuple[str, Row, bool] | Error | None] = queue.SimpleQueue()
    ended = threading.Event()

    def follow(namespace: str, version: str, query: dict[str, str]) -> None:
        try:
            for row, is_gone in client.watch(fleet.path(namespace), version, **query):
                if ended.is_set():
                    return
                news.put((namespace, row, is_gone))
            news.put(None)
        except Error as error:
            news.put(error)

    for namespace, source in fleet.watches.items():
        threading.Thread(target=follow, args=(namespace, *source), daemon=True).start()
    due = 0.0
    while not ended.is_set():
        if time.monotonic() >= due:
            yield sorted({*fleet.nodes, *shown})
            due = time.monotonic() + _REVIEW
        try:
            event = news.get(timeout=max(0, due - time.monotonic()))
        except queue.Empty:
            continue
        if isinstance(event, Error):
            raise event
        name = event and fleet.note(*event)
        if name and not fleet.lacks_pods_of(name):
            yield [name]
        elif name != "":  # A pod that is not bound yet has no node.
            ended.set()
