"""A device of a report, as the commands judge and show it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fastdp.kubectl.fleet import Fleet, Node
from fastdp.kubectl.output import some
from fastdp.model import Error
from fastdp.report import Device, Holder
from fastdp.runtime.text import iso_time

HEALTHS = ("Healthy", "Unhealthy", "Missing", "Cordoned", "Withheld", "Unserved", "Unknown")


class Gpu(NamedTuple):
    node: str
    device: Device
    health: str
    reason: str
    is_dry_run: bool = False  # Its node only says what healing would do.

    @classmethod
    def of(cls, node: str, device: Device, silence: str) -> "Gpu":
        reason = "; ".join([fault.reason for fault in device.faults])
        if silence:
            return cls(node, device, "Unknown", silence + (reason and f"; it last said: {reason}"))
        if device.missing:
            is_said = any(fault.check != "cordon" for fault in device.faults)
            reasons = filter(None, ["" if is_said else "it has vanished", reason])
            return cls(node, device, "Missing", "; ".join(reasons))
        if device.faults:
            is_cordoned = all(fault.check == "cordon" for fault in device.faults)
            return cls(node, device, "Cordoned" if is_cordoned else "Unhealthy", reason)
        if device.withheld:
            return cls(node, device, "Withheld", device.withheld)
        return cls(node, device, "Unserved" if device.unserved else "Healthy", device.unserved)

    @property
    def is_unhealthy(self) -> bool:
        return self.health not in ("Healthy", "Withheld", "Unserved")

    @property
    def room(self) -> float:
        """The shares that a new pod could have."""
        device = self.device
        is_open = self.health == "Healthy" and device.used is not None
        return max(0, device.shares - (device.used or 0)) if is_open else 0

    @property
    def idlers(self) -> list[Holder]:
        return [
            each for each in self.device.holders if each.idle_since and self.health != "Unknown"
        ]

    def hours_lost(self, now: float) -> float:
        return sum(each.share * max(0, now - each.idle_since) for each in self.idlers) / 3600

    def record(self, now: float) -> dict[str, Any]:
        """For -o json and -o yaml."""
        device, healing, idlers = self.device, self.device.healing, self.idlers
        return {
            "node": self.node,
            "name": device.name or None,
            "address": device.address or None,
            "parent": device.parent or None,
            "resource": device.resource or None,
            "model": device.model or None,
            "memoryBytes": int(device.memory) or None,
            "health": self.health,
            "reason": self.reason or None,
            "shares": device.shares,
            "sharesInUse": None if self.health == "Unknown" else device.used,
            "free": self.room > 0,
            "idle": bool(idlers),
            "gpuHoursLost": round(self.hours_lost(now), 3),
            "holders": [
                {
                    "pod": each.pod,
                    "share": each.share,
                    "idleSince": iso_time(each.idle_since) if each in idlers else None,
                }
                for each in device.holders
            ],
            "faults": [
                {
                    "check": each.check,
                    "reason": each.reason,
                    "since": iso_time(each.since) if each.since else None,
                    "cure": each.cure or None,
                }
                for each in device.faults
            ],
            "healing": healing and {"state": healing.state, "note": healing.note or None},
        }

    def __str__(self) -> str:
        return f"{self.node}/{self.device.name}" if self.device.name else f"a GPU of {self.node}"


def of_node(fleet: Fleet, node: Node) -> list[Gpu]:
    """A silent node that has named no GPU gets one nameless entry."""
    silence = fleet.silence(node)
    devices = (node.report and node.report.devices) or [Device("")] * bool(silence)
    is_dry = bool(node.report and "dry-run" in node.report.features)
    return [Gpu.of(node.name, each, silence)._replace(is_dry_run=is_dry) for each in devices]


def of_fleet(fleet: Fleet) -> Iterator[Gpu]:
    return (gpu for node in fleet.served() for gpu in of_node(fleet, node))


def named(fleet: Fleet, node: Node, text: str) -> Gpu:
    gpus, word = [gpu for gpu in of_node(fleet, node) if gpu.device.name], text.strip().lower()
    for device in node.report.divided if node.report else ():
        gpus.append(Gpu.of(node.name, device, fleet.silence(node)))
    found = [gpu for gpu in gpus if word and word in _names(gpu.device)]
    if len(found) > 1:  # A missing GPU's name may be another's by now.
        choices = [f"{g.device.address or g.device.alias} ({g.health})" for g in found]
        raise Error(
            f"{text!r} means {len(found)} devices on {node.name}: say {some(choices, ' or ')}"
        )
    if not found:
        known = ", ".join(gpu.device.name for gpu in gpus[:16]) or "none"
        raise Error(f"{node.name} reports no device {text!r}; it has {known}")
    return found[0]


def _names(device: Device) -> set[str]:
    address = device.address
    spellings = address, address.replace(":", "-"), address.removeprefix("0000:")
    return {name.lower() for name in (device.name, device.alias, device.dra_name, *spellings)}
