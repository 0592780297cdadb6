"""The view in Prometheus's format, made at each scrape so that no series outlives its pod."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CollectorRegistry, HistogramMetricFamily
from prometheus_client.registry import Collector

from fastdp import __version__
from fastdp.health.counters import LATENCY_BOUNDS
from fastdp.model import PRESENCE
from fastdp.observe.view import Record, View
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
    "device_fault": "Always 1, for each fault that a device has now.",
    "device_last_fault_timestamp_seconds": "When the check last began to fail, passed or not.",
    "device_missing": "Always 1, for hardware that has vanished and not returned.",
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
    "container_share_enforced": "Whether a means of --enforce is in effect for its share.",
    "evictions_total": "Pods evicted for staying over their share of the device.",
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
        return [*families.values(), self._latency()]

    def _samples(self) -> Iterator[_Sample]:
        yield "build_info", {"version": __version__}, 1
        yield "config_refused", {}, bool(self._view.refusal())
        for name in ("log_lines_dropped_total", "uevent_overflows_total"):
            yield name, {}, LOSSES[name]
        counts = {}
        for offer in self._view.offers():
            labels = {"resource": offer.name}
            count = counts[offer.name] = offer.counters.read()[0]
            yield "kubelet_listening", labels, offer.listening
            yield "registrations_total", labels, count["registration",]
            yield "allocations_total", labels, count["allocation",]
            for reason in ("unknown", "unhealthy", "other"):
                yield "refusals_total", {**labels, "reason": reason}, count["refusal", reason]

        devices = self._view.devices()
        for device in devices:
            resource, name = device["resource"], device["name"]
            labels = {"resource": resource, "device": name, "address": device["address"]}
            yield from _device_samples(device, labels)
            for state in ("healthy", "unhealthy") if resource in counts else ():
                changes = counts[resource]["transition", name, state]
                yield "health_transitions_total", {**labels, "to": state}, changes
            for kind in ("compute", "memory") if resource in counts and self._view.enforces else ():
                yield (
                    "evictions_total",
                    {**labels, "of": kind},
                    counts[resource]["eviction", name, kind],
                )
        yield from self._history_samples(devices)
        for use in self._view.usage(devices):
            yield from _usage_samples(use)

    def _history_samples(self, devices: Sequence[Record]) -> Iterator[_Sample]:
        histories = {offer.name: offer.counters.history for offer in self._view.offers()}
        for device in devices:
            resource, name, address = device["resource"], device["name"], device["address"]
            if resource in histories and (
                began := histories[resource].last_faults.get((name, address))
            ):
                labels = {"resource": resource, "device": name, "address": address}
                for check, since in began.items():
                    yield "device_last_fault_timestamp_seconds", {**labels, "check": check}, since
        # Hardware may return under another name, or in another resource.
        present = {
            device["address"]
            for device in devices
            if not any(fault["check"] == PRESENCE for fault in device["faults"])
        }
        for resource, history in histories.items():
            for name, address in {(unit.name, unit.address) for unit in history.missing.values()}:
                if address not in present:
                    labels = {"resource": resource, "device": name, "address": address}
                    yield "device_missing", labels, 1

    def _latency(self) -> Metric:
        family = HistogramMetricFamily(
            "fastdp_event_to_send_seconds",
            "From our hearing of a change to its having been sent to the kubelet.",
            labels=["resource"],
        )
        for offer in self._view.offers():
            _, buckets, total = offer.counters.read()
            bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
            family.add_metric(
                [offer.name], list(zip(bounds, accumulate(buckets), strict=True)), total
            )
        return family


def _device_samples(device: Record, labels: Record) -> Iterator[_Sample]:
    yield "device_healthy", labels, device["healthy"]
    # Two cordons may reach a device with the same reason, and a series must not repeat.
    for check, reason in dict.fromkeys(
        (each["check"], each["reason"]) for each in device["faults"]
    ):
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
        for means in MEANS:
            is_enforced = means in pod["enforced_by"]
            yield "container_share_enforced", {**labels, **_who(pod), "by": means}, is_enforced


def _usage_samples(use: Record) -> Iterator[_Sample]:
    labels = {"device": use["device"], "address": use["address"], **_who(use)}
    for engine, busy in use["engines"].items():
        yield "container_engine_busy_ratio", {**labels, "engine": engine}, busy
    for region, size in use["memory_bytes"].items():
        yield "container_memory_bytes", {**labels, "region": region}, size
    for kind in ("compute", "memory") if use["share"] is not None else ():
        yield "container_over_share", {**labels, "of": kind}, kind in use["over_share"]


def _who(record: Record) -> Record:
    return {key: record[key] for key in ("namespace", "pod", "container")}
