"""The view in Prometheus's format, made at each scrape so that no series outlives its pod."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CollectorRegistry, HistogramMetricFamily
from prometheus_client.registry import Collector

from fastdp import __version__
from fastdp.health.counters import HEAL_BOUNDS, LATENCY_BOUNDS
from fastdp.inventory.expected import counts as gpu_counts
from fastdp.observe.view import Healing, Record, View
from fastdp.runtime.losses import LOSSES
from fastdp.settings import MEANS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FAMILIES = {
    "build_info": "Always 1, with the version as a label.",
    "log_lines_dropped_total": "Log lines dropped because nobody was reading them.",
    "uevent_overflows_total": "Times that the kernel dropped uevents, and perhaps a GPU's fault.",
    "config_refused": "Whether an edit of the config stands refused.",
    "kubelet_listening": "Whether the kubelet is connected for the resource.",
    "registrations_total": "Times that the kubelet has connected.",
    "allocations_total": "Containers given devices.",
    "refusals_total": "Containers refused devices.",
    "device_healthy": "Whether the device has no fault.",
    "device_withheld": "Whether it is kept from new pods, since a pod may hold it on other terms.",
    "device_fault": "Always 1, for each fault that a device has now.",
    "device_last_fault_timestamp_seconds": "When the check last began to fail, passed or not.",
    "device_missing": "Always 1, for hardware that has vanished, until it returns or is cleared.",
    "gpu_unserved": "Always 1, for each GPU that is on the bus but is offered to no pod.",
    "gpus_expected": "The GPUs that the resource's `expect` names.",
    "gpus_found": "The GPUs that it has, healthy or not.",
    "gpu_info": "Always 1, for each GPU whose sensors are read.",
    "gpu_holder": "Always 1, for each container that holds the GPU or a part of it.",
    "gpu_suspended": "Whether it is suspended. It then has no readings.",
    "gpu_utilization_ratio": "The part of the time that it is busy.",
    "gpu_engine_utilization_ratio": "The same for its memory and its video engines.",
    "gpu_memory_used_bytes": "Its memory that is in use.",
    "gpu_memory_total_bytes": "All of its memory.",
    "gpu_temperature_celsius": "Its temperature.",
    "gpu_power_watts": "The power that it draws.",
    "gpu_energy_joules_total": "The energy that it has drawn.",
    "gpu_clock_hertz": "The speed of its clock.",
    "gpu_throttled": "Whether it is slowed for that reason.",
    "gpu_memory_errors_total": "Errors in its memory.",
    "gpu_idle_seconds": "For how long the pod has held it unused, once that counts as idle.",
    "gpu_wasted_seconds_total": "That time, times the pod's share. It is 0 unless the GPU is idle.",
    "notices": "How many notices for the operator stand, as `fastdp status` shows them.",
    "health_transitions_total": "Times that the device's health has changed.",
    "device_shares": "Shares that the device is offered in.",
    "device_shares_in_use": "Shares that containers hold.",
    "claim_share_ratio": "The part of the device that the DRA claim holds.",
    "claim_memory_bytes": "The memory that it has reserved.",
    "container_share_ratio": "The part of the device that the container holds.",
    "container_engine_busy_ratio": "The part of the time that it kept a kind of engine busy.",
    "container_memory_bytes": "The GPU memory that it uses.",
    "container_over_share": "Whether it uses more of the device than it holds.",
    "container_memory_limit_bytes": "The GPU memory that its share allows, enforced or not.",
    "container_share_enforced": "Whether MIG or a means of --enforce is in effect for its share.",
    "evictions_total": "Pods evicted for staying over their share of the device.",
    "heal_state": "Always 1, for each GPU that healing has not returned to service.",
    "heal_brake_pulled": "Whether a brake has stopped healing, since too much failed at once.",
    "heal_evictions_total": "Pods evicted from a failed or drained GPU.",
    "heal_repairs_total": "Repairs, by whether the GPU then passed its check.",
}
_READINGS = {  # The metric of each field of Telemetry, and the label that tells its values apart.
    "suspended": ("gpu_suspended", ""),
    "utilization": ("gpu_utilization_ratio", ""),
    "engines": ("gpu_engine_utilization_ratio", "engine"),
    "memory_used_bytes": ("gpu_memory_used_bytes", ""),
    "memory_total_bytes": ("gpu_memory_total_bytes", ""),
    "temperature_celsius": ("gpu_temperature_celsius", "sensor"),
    "power_watts": ("gpu_power_watts", ""),
    "energy_joules": ("gpu_energy_joules_total", ""),
    "clock_hertz": ("gpu_clock_hertz", "clock"),
    "throttled": ("gpu_throttled", "reason"),
    "memory_errors": ("gpu_memory_errors_total", "type"),
}
_HEAL_TIMES = {
    "move": "From a fault until the last of its pods has left the GPU.",
    "repair": "From the start of a repair until the GPU is back in service.",
}

_Sample = tuple[str, Record, float]


class Metrics(Collector):
    def __init__(self, view: View) -> None:
        self._view = view
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)

    def render(self) -> str:
        return generate_latest(self._registry).decode()

    def collect(self) -> Iterable[Metric]:
        families = {}
        for name, text in _FAMILIES.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            families[name] = Metric(f"fastdp_{name.removesuffix('_total')}", text, kind)
        for name, labels, value in self._samples():
            texts = {k: str(v or "").encode(errors="replace").decode() for k, v in labels.items()}
            families[name].add_sample(f"fastdp_{name}", texts, value)
        healing = self._view.healing
        return [*families.values(), self._latency(), *(_heal_times(healing) if healing else ())]

    def _samples(self) -> Iterator[_Sample]:
        yield "build_info", {"version": __version__}, 1
        yield "config_refused", {}, bool(self._view.refusal())
        for name in ("log_lines_dropped_total", "uevent_overflows_total"):
            yield name, {}, LOSSES[name]
        snapshot, counts = self._view.snapshot(), self._view.counters.read()
        for reason, count in Counter(each.reason for each in self._view.notices.current()).items():
            yield "notices", {"reason": reason}, count
        for gpu in self._view.unserved(snapshot):
            yield "gpu_unserved", gpu._asdict(), 1
        for resource, found, expected in gpu_counts(snapshot):
            yield "gpus_found", {"resource": resource}, found
            yield "gpus_expected", {"resource": resource}, expected
        for record in self._view.meters.report(snapshot) if self._view.meters else ():
            yield from _gpu_samples(record)
        plugins = snapshot.placement.plugins.items()
        deaf = {r.name for name, rs in plugins if not self._view.is_listening(name) for r in rs}
        for name in snapshot.placement.by_resource:
            labels = {"resource": name}
            yield "kubelet_listening", labels, name not in deaf
            yield "registrations_total", labels, counts[name, "registration"]
            yield "allocations_total", labels, counts[name, "allocation"]
            for cause in ("unknown", "unhealthy", "withheld", "other"):
                yield "refusals_total", {**labels, "reason": cause}, counts[name, "refusal", cause]
        devices, changes = self._view.devices(snapshot), self._view.changes
        for device in devices:
            resource, name, address = device["resource"], device["name"], device["address"]
            labels = {"resource": resource, "device": name, "address": address}
            yield from _device_samples(device, labels)
            for state in ("healthy", "unhealthy"):
                count = counts[resource, "transition", name, state]
                yield "health_transitions_total", {**labels, "to": state}, count
            for of in ("compute", "memory") if self._view.enforcement else ():
                count = counts[resource, "eviction", name, of]
                yield "evictions_total", {**labels, "of": of}, count
            for check, since in changes.last_faults.get((resource, name, address), {}).items():
                yield "device_last_fault_timestamp_seconds", {**labels, "check": check}, since
        missing = self._view.roster.missing(snapshot)
        for resource, name, address in {(gpu.resource, gpu.name, gpu.address) for gpu in missing}:
            yield "device_missing", {"resource": resource, "device": name, "address": address}, 1
        for use in self._view.usage(devices):
            yield from _usage_samples(use)
        if self._view.healing:
            yield from _heal_samples(self._view.healing)

    def _latency(self) -> Metric:
        family = HistogramMetricFamily(
            "fastdp_event_to_send_seconds",
            "From our hearing of a change to its having been sent to the kubelet.",
            labels=["resource"],
        )
        counts, bounds = self._view.counters.read(), [*map(str, LATENCY_BOUNDS), "+Inf"]
        for name in self._view.snapshot().placement.by_resource:
            totals = accumulate(counts[name, "sent", index] for index in range(len(bounds)))
            buckets = list(zip(bounds, totals, strict=True))
            family.add_metric([name], buckets, counts[name, "nanoseconds"] / 1e9)
        return family


def _device_samples(device: Record, labels: Record) -> Iterator[_Sample]:
    yield "device_healthy", labels, device["healthy"]
    yield "device_withheld", labels, bool(device["withheld"])
    # Two cordons may reach a device with the same reason, and a series must not repeat.
    faults = dict.fromkeys((each["check"], each["reason"]) for each in device["faults"])
    for check, reason in faults:
        yield "device_fault", {**labels, "check": check, "reason": reason}, 1
    yield "device_shares", labels, device["shares"]
    if device["shares_in_use"] is not None:
        yield "device_shares_in_use", labels, device["shares_in_use"]
    for name, key in ("claim_share_ratio", "share"), ("claim_memory_bytes", "memory_bytes"):
        totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        for claim in device["claims"]:  # One claim may have two shares of a device.
            totals[claim["namespace"], claim["claim"]] += claim[key] or 0
        for (namespace, claim), total in totals.items():
            yield name, {**labels, "namespace": namespace, "claim": claim}, total
    for pod in device["pods"]:
        yield "container_share_ratio", labels | _who(pod), pod["share"]
        if pod["memory_limit_bytes"] is not None:
            yield "container_memory_limit_bytes", labels | _who(pod), pod["memory_limit_bytes"]
        # Most nodes have no use for a series about MPS or MIG.
        for means in dict.fromkeys([*(m for m in MEANS if m != "mps"), *pod["enforced_by"]]):
            is_enforced = means in pod["enforced_by"]
            yield "container_share_enforced", {**labels, **_who(pod), "by": means}, is_enforced


def _gpu_samples(gpu: Record) -> Iterator[_Sample]:
    labels = {"device": gpu["name"], "address": gpu["address"]}
    yield "gpu_info", labels | {key: gpu[key] for key in ("vendor", "model", "uuid", "index")}, 1
    for field, (name, label) in _READINGS.items():
        if label:
            yield from ((name, {**labels, label: key}, value) for key, value in gpu[field].items())
        elif gpu[field] is not None:
            yield name, labels, gpu[field]
    for holder in gpu["pods"]:
        yield "gpu_holder", labels | _who(holder), 1
    # Each count starts at 0, since Prometheus's `increase` misses a series' first value.
    wasted = {(each["namespace"], each["pod"]): 0 for each in gpu["pods"]}
    for each in gpu["idle"]:
        namespace, pod = each["namespace"], each["pod"]
        wasted[namespace, pod] = each["wasted_seconds"]
        yield "gpu_idle_seconds", {**labels, "namespace": namespace, "pod": pod}, each["seconds"]
    for (namespace, pod), seconds in wasted.items() if gpu["measured"] else ():
        yield "gpu_wasted_seconds_total", {**labels, "namespace": namespace, "pod": pod}, seconds


def _usage_samples(use: Record) -> Iterator[_Sample]:
    labels = {"device": use["device"], "address": use["address"], **_who(use)}
    for engine, busy in use["engines"].items():
        yield "container_engine_busy_ratio", {**labels, "engine": engine}, busy
    for region, size in use["memory_bytes"].items():
        yield "container_memory_bytes", {**labels, "region": region}, size
    for kind in ("compute", "memory") if use["share"] is not None else ():
        yield "container_over_share", {**labels, "of": kind}, kind in use["over_share"]


def _heal_samples(healing: Healing) -> Iterator[_Sample]:
    report, counts = healing.report(), healing.counts()
    for gpu in (each for each in report["devices"] if each["state"] != "in service"):
        labels = {"resource": gpu["resource"], "device": gpu["name"], "address": gpu["address"]}
        yield "heal_state", {**labels, "state": gpu["state"]}, 1
    for brake in ("node", "fleet"):
        yield "heal_brake_pulled", {"brake": brake}, brake in report["brakes"]
    yield "heal_evictions_total", {}, counts.get(("evictions",), 0)
    for result in ("passed", "failed"):
        yield "heal_repairs_total", {"result": result}, counts.get(("repairs", result), 0)


def _heal_times(healing: Healing) -> Iterator[Metric]:
    counts, bounds = healing.counts(), [*map(str, map(float, HEAL_BOUNDS)), "+Inf"]
    for name, text in _HEAL_TIMES.items():
        totals = accumulate(counts.get((name, index), 0) for index in range(len(bounds)))
        buckets, seconds = list(zip(bounds, totals, strict=True)), counts.get((name, "ms"), 0) / 1e3
        yield HistogramMetricFamily(f"fastdp_heal_{name}_seconds", text, buckets, seconds)


def _who(record: Record) -> Record:
    return {key: record[key] for key in ("namespace", "pod", "container")}
