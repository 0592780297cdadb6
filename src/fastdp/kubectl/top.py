"""`kubectl fastdp top`. Readings are never stored, so it asks each node's daemon for them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec

from fastdp.kubectl.client import PARALLEL, Client, Json, Refused, path_of
from fastdp.kubectl.fleet import Fleet, Node
from fastdp.kubectl.options import Options
from fastdp.kubectl.output import Table, dump, nothing, some, warn, word
from fastdp.model import Error
from fastdp.report import Amount
from fastdp.runtime.text import gibibytes


class _Gpu(msgspec.Struct):
    name: str
    address: str
    model: str | None = None
    suspended: bool | None = None
    utilization: Amount | None = None
    memory_used_bytes: Amount | None = None
    memory_total_bytes: Amount | None = None
    temperature_celsius: dict[str, float] = {}
    power_watts: Amount | None = None
    clock_hertz: dict[str, Amount] = {}
    throttled: dict[str, bool] = {}
    memory_errors: dict[str, Amount] = {}
    pods: list["_Use"] = []


class _Use(msgspec.Struct):
    namespace: str
    pod: str
    device: str | None = None
    engines: dict[str, Amount] = {}
    memory_bytes: dict[str, Amount] = {}


class _Usage(msgspec.Struct):
    """The query server's /usage."""

    gpus: list[_Gpu] = []
    usage: list[_Use] = []


_FORMATS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "node": ("NODE", str),
    "namespace": ("NAMESPACE", str),
    "pod": ("POD", str),
    "name": ("DEVICE", str),
    "model": ("MODEL", word),
    "address": ("ADDRESS", str),
    "podCount": ("PODS", str),
    "gpus": ("GPUS", "{:g}".format),
    "busyGpus": ("BUSY-GPUS", "{:.2f}".format),
    "utilization": ("BUSY", "{:.0%}".format),
    "memoryUsedBytes": ("MEMORY", gibibytes),
    "memoryTotalBytes": ("TOTAL", gibibytes),
    "temperatureCelsius": ("TEMP", "{:.0f}C".format),
    "powerWatts": ("POWER", "{:.0f}W".format),
    "clockHertz": ("CLOCK", lambda hertz: f"{hertz / 1e6:.0f}MHz"),
    "uncorrectedErrors": ("ERRORS", "{:.0f}".format),
    "state": ("STATE", ",".join),
    "holders": ("HOLDERS", ",".join),
}
_WIDE = "address", "clockHertz", "uncorrectedErrors"


def top(client: Client, given: Options) -> None:
    fleet = Fleet.reporting(client, given.selector, given.nodes)
    nodes = [node for node in fleet.served() if not node.report or node.report.devices]
    with ThreadPoolExecutor(PARALLEL) as pool:
        answers = list(pool.map(partial(_ask, client, fleet, given.by), nodes))
    read, problems = [], defaultdict(list)
    for node, answer in zip(nodes, answers, strict=True):
        if isinstance(answer, str):
            problems[answer].append(node.name)
        else:
            read.append((node, answer))
    texts = [f"no readings from {some(names)}: {why}" for why, names in problems.items()]
    if texts and not read:
        raise Error(some(texts, "; "))
    rows = _gpus if given.by == "gpus" else _pods
    records = [each for node, usage in read for each in rows(node, usage, given.namespace)]
    if given.by != "gpus":
        records.sort(key=lambda each: (each["namespace"], each["pod"]))
    _show(_namespaces(records) if given.by == "namespaces" else records, given)
    for text in texts:
        warn(text)


def _ask(client: Client, fleet: Fleet, by: str, node: Node) -> _Usage | str:
    """Its readings, or why there are none."""
    if (silence := fleet.silence(node)) or not (report := node.report):
        return silence
    needs = {
        "telemetry.enabled": "telemetry" in report.features
        or (by != "gpus" and "usage" in report.features),
        "query.expose": report.port,
    }
    if lacks := [value for value, is_met in needs.items() if not is_met]:
        return f"it needs the chart value{'s' * (len(lacks) > 1)} {' and '.join(lacks)}"
    if not node.namespace:
        return "its fastdp does not name its pod in FASTDP_POD"
    try:
        pod = path_of("pods", f"{report.pod.rpartition('/')[2]}:{report.port}", node.namespace)
        return msgspec.convert(client.get(f"{pod}/proxy/usage"), _Usage)
    except (Error, msgspec.ValidationError) as error:
        if isinstance(error, Refused) and error.status == HTTPStatus.SERVICE_UNAVAILABLE:
            return f"the API server cannot reach port {report.port} of fastdp's pod"
        return str(error)


def _gpus(node: Node, usage: _Usage, namespace: str | None) -> Iterator[Json]:
    for gpu in usage.gpus:
        if namespace and all(each.namespace != namespace for each in gpu.pods):
            continue
        throttles = [f"{why}-throttled" for why, is_on in gpu.throttled.items() if is_on]
        yield {
            "node": node.name,
            "name": gpu.name,
            "address": gpu.address,
            "model": gpu.model,
            "utilization": gpu.utilization,
            "memoryUsedBytes": gpu.memory_used_bytes,
            "memoryTotalBytes": gpu.memory_total_bytes,
            "temperatureCelsius": gpu.temperature_celsius.get("gpu"),
            "powerWatts": gpu.power_watts,
            "clockHertz": gpu.clock_hertz.get("graphics"),
            "uncorrectedErrors": gpu.memory_errors.get("uncorrected"),
            "state": ["suspended"] if gpu.suspended else throttles,
            "holders": sorted({f"{each.namespace}/{each.pod}" for each in gpu.pods}),
        }


def _pods(node: Node, usage: _Usage, namespace: str | None) -> Iterator[Json]:
    held: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for device in node.report.devices if node.report else ():
        for holder in device.holders if device.address or device.model else ():
            held[holder.pod][device.name] = holder.share
    for name, shares in held.items():
        own_namespace, _, pod = name.rpartition("/")
        if namespace in (None, own_namespace):
            busy, memory = zip(*(_use(usage, name, device) for device in shares), strict=True)
            yield {
                "namespace": own_namespace,
                "pod": pod,
                "node": node.name,
                "gpus": round(sum(shares.values()), 4),
                "busyGpus": _total(busy),
                "memoryUsedBytes": _total(memory),
            }


def _use(usage: _Usage, pod: str, device: str) -> tuple[float | None, float | None]:
    """How busy the pod keeps the device, and its memory there.

    Where it has a whole GPU to itself, the GPU's sensors tell. They see more than fdinfo does.
    """
    busy = memory = None
    own = [u for u in usage.usage if (f"{u.namespace}/{u.pod}", u.device) == (pod, device)]
    if any(each.engines for each in own):
        busy = min(1, sum(max(each.engines.values(), default=0) for each in own))
    if own:
        sizes = (pair for each in own for pair in each.memory_bytes.items())
        memory = _total([size for region, size in sizes if region.startswith(("vram", "local"))])
    for gpu in (gpu for gpu in usage.gpus if gpu.name == device):
        if {(f"{each.namespace}/{each.pod}", each.device) for each in gpu.pods} == {(pod, device)}:
            busy = busy if gpu.utilization is None else gpu.utilization
            memory = memory if gpu.memory_used_bytes is None else gpu.memory_used_bytes
    return busy, memory


def _namespaces(pods: Iterable[Json]) -> list[Json]:
    groups = defaultdict(list)
    for pod in pods:
        groups[pod["namespace"]].append(pod)
    sums = "gpus", "busyGpus", "memoryUsedBytes"
    return [
        {"namespace": name, "podCount": len(own), **{k: _total([p[k] for p in own]) for k in sums}}
        for name, own in groups.items()
    ]


def _total(values: Sequence[float | None]) -> float | None:
    """None unless all are known, since a part of the sum would pass for the whole."""
    return round(sum(filter(None, values)), 4) if values and None not in values else None


def _show(records: Sequence[Json], given: Options) -> None:
    if given.output in ("json", "yaml"):
        dump({"apiVersion": "fastdp/v1", "kind": "UsageList", "items": records}, given.output)
    elif records:
        keys = [key for key in records[0] if given.output == "wide" or key not in _WIDE]
        Table([_FORMATS[key][0] for key in keys], has_headings=not given.no_headers).add(
            ["" if each[key] is None else _FORMATS[key][1](each[key]) for key in keys]
            for each in records
        )
    else:
        where = f" in the namespace {given.namespace}" if given.namespace else ""
        what = "No GPU has readings" if given.by == "gpus" else "No pod holds a GPU"
        nothing(f"{what}{where}.")
