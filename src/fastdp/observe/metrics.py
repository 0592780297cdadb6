"""The view in Prometheus's format, made at each scrape so that no series outlives its pod."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from fastdp import __version__
from fastdp.health.counters import HEAL_BOUNDS, LATENCY_BOUNDS, Key
from fastdp.inventory.expected import counts as gpu_counts
from fastdp.observe.exposition import Series, histogram, labels, write
from fastdp.observe.view import Healing, Record, View
from fastdp.runtime.losses import LOSSES
from fastdp.settings import MEANS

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
_LATENCY = {
    "event_to_send_seconds": "From our hearing of a change to its having been sent to the kubelet."
}
_HEAL_TIMES = {
    "heal_move_seconds": "From a fault until the last of its pods has left the GPU.",
    "heal_repair_seconds": "From the start of a repair until the GPU is back in service.",
}
_USUAL_MEANS = [each for each in MEANS if each != "mps"]  # Few nodes have MPS or MIG.

_word = lru_cache(256)(labels)  # For the few values that nearly every device repeats.


def render(view: View) -> str:
    return write(_FAMILIES, _LATENCY | (_HEAL_TIMES if view.healing else {}), _series(view))


def _series(view: View) -> Iterator[Series]:
    yield "build_info", labels(version=__version__), 1
    yield "config_refused", "", bool(view.refusal())
    for name in ("log_lines_dropped_total", "uevent_overflows_total"):
        yield name, "", LOSSES[name]
    snapshot, counts = view.snapshot(), view.counters.read()
    for reason, count in Counter(each.reason for each in view.notices.current()).items():
        yield "notices", labels(reason=reason), count
    for gpu in view.unserved(snapshot):
        yield "gpu_unserved", labels(**gpu._asdict()), 1
    for resource, found, expected in gpu_counts(snapshot):
        yield "gpus_found", labels(resource=resource), found
        yield "gpus_expected", labels(resource=resource), expected
    for record in view.meters.report(snapshot) if view.meters else ():
        yield from _of_gpu(record)
    plugins = snapshot.placement.plugins.items()
    deaf = {r.name for name, rs in plugins if not view.is_listening(name) for r in rs}
    for name in snapshot.placement.by_resource:
        yield "kubelet_listening", labels(resource=name), name not in deaf
        yield from _of_resource(name, counts)
    devices, last_faults = view.devices(snapshot), view.changes.last_faults
    for device in devices:
        resource, name, address = device["resource"], device["name"], device["address"]
        its = labels(resource=resource, device=name, address=address)
        yield from _of_device(device, its)
        for state in ("healthy", "unhealthy"):
            count = counts.get((resource, "transition", name, state), 0)
            yield "health_transitions_total", its + _word(to=state), count
        for of in ("compute", "memory") if view.enforcement else ():
            yield "evictions_total", its + _word(of=of), counts[resource, "eviction", name, of]
        for check, since in last_faults.get((resource, name, address), {}).items():
            yield "device_last_fault_timestamp_seconds", its + labels(check=check), since
    missing = view.roster.missing(snapshot)
    for resource, name, address in {(gpu.resource, gpu.name, gpu.address) for gpu in missing}:
        yield "device_missing", labels(resource=resource, device=name, address=address), 1
    for use in view.usage(devices):
        yield from _of_use(use)
    if view.healing:
        yield from _of_healing(view.healing)


def _of_resource(name: str, counts: Counter[Key]) -> Iterator[Series]:
    its = labels(resource=name)
    yield "registrations_total", its, counts[name, "registration"]
    yield "allocations_total", its, counts[name, "allocation"]
    for cause in ("unknown", "unhealthy", "withheld", "other"):
        yield "refusals_total", its + _word(reason=cause), counts[name, "refusal", cause]
    sent = (counts[name, "sent", index] for index in range(len(LATENCY_BOUNDS) + 1))
    seconds = counts[name, "nanoseconds"] / 1e9
    yield from histogram("event_to_send_seconds", its, LATENCY_BOUNDS, sent, seconds)


def _of_device(device: Record, its: str) -> Iterator[Series]:
    yield "device_healthy", its, device["healthy"]
    yield "device_withheld", its, bool(device["withheld"])
    # Two cordons may reach a device with the same reason, and a series must not repeat.
    for fault in {labels(check=f["check"], reason=f["reason"]): 1 for f in device["faults"]}:
        yield "device_fault", its + fault, 1
    yield "device_shares", its, device["shares"]
    if device["shares_in_use"] is not None:
        yield "device_shares_in_use", its, device["shares_in_use"]
    claims = defaultdict(list)
    for each in device["claims"]:  # One claim may have two shares of a device.
        claims[its + labels(namespace=each["namespace"], claim=each["claim"])].append(each)
    for claim, own in claims.items():
        yield "claim_share_ratio", claim, sum([each["share"] for each in own])
        yield "claim_memory_bytes", claim, sum([each["memory_bytes"] or 0 for each in own])
    for pod in device["pods"]:
        holder, enforced = its + _who(pod), pod["enforced_by"]
        yield "container_share_ratio", holder, pod["share"]
        if pod["memory_limit_bytes"] is not None:
            yield "container_memory_limit_bytes", holder, pod["memory_limit_bytes"]
        for means in dict.fromkeys([*_USUAL_MEANS, *enforced]):
            yield "container_share_enforced", holder + _word(by=means), means in enforced


def _of_gpu(gpu: Record) -> Iterator[Series]:
    its = labels(device=gpu["name"], address=gpu["address"])
    yield "gpu_info", its + labels(**{k: gpu[k] for k in ("vendor", "model", "uuid", "index")}), 1
    for field, (name, label) in _READINGS.items():
        if label:
            yield from ((name, its + labels(**{label: k}), v) for k, v in gpu[field].items())
        elif gpu[field] is not None:
            yield name, its, gpu[field]
    for holder in gpu["pods"]:
        yield "gpu_holder", its + _who(holder), 1
    # Each count starts at 0, since Prometheus's `increase` misses a series' first value.
    wasted = {labels(namespace=each["namespace"], pod=each["pod"]): 0 for each in gpu["pods"]}
    for each in gpu["idle"]:
        pod = labels(namespace=each["namespace"], pod=each["pod"])
        wasted[pod] = each["wasted_seconds"]
        yield "gpu_idle_seconds", its + pod, each["seconds"]
    for pod, seconds in wasted.items() if gpu["measured"] else ():
        yield "gpu_wasted_seconds_total", its + pod, seconds


def _of_use(use: Record) -> Iterator[Series]:
    its = labels(device=use["device"], address=use["address"]) + _who(use)
    for engine, busy in use["engines"].items():
        yield "container_engine_busy_ratio", its + _word(engine=engine), busy
    for region, size in use["memory_bytes"].items():
        yield "container_memory_bytes", its + _word(region=region), size
    for kind in ("compute", "memory") if use["share"] is not None else ():
        yield "container_over_share", its + _word(of=kind), kind in use["over_share"]


def _of_healing(healing: Healing) -> Iterator[Series]:
    report, counts = healing.report(), healing.counts()
    for gpu in (each for each in report["devices"] if each["state"] != "in service"):
        its = labels(resource=gpu["resource"], device=gpu["name"], address=gpu["address"])
        yield "heal_state", its + labels(state=gpu["state"]), 1
    for brake in ("node", "fleet"):
        yield "heal_brake_pulled", labels(brake=brake), brake in report["brakes"]
    yield "heal_evictions_total", "", counts.get(("evictions",), 0)
    for result in ("passed", "failed"):
        yield "heal_repairs_total", labels(result=result), counts.get(("repairs", result), 0)
    for name in ("move", "repair"):
        took = (counts.get((name, index), 0) for index in range(len(HEAL_BOUNDS) + 1))
        seconds = counts.get((name, "ms"), 0) / 1e3
        yield from histogram(f"heal_{name}_seconds", "", HEAL_BOUNDS, took, seconds)


def _who(record: Record) -> str:
    return labels(namespace=record["namespace"], pod=record["pod"], container=record["container"])
