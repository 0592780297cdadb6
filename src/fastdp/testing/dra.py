"""The kubelet's side of DRA: choosing a driver's version, and calling it."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from fastdp.api import dra_pb2 as pb
from fastdp.api import drahealth_pb2 as health_pb
from fastdp.api import rpc
from fastdp.testing.client import Refused

DRA_VERSIONS = ("v1.DRAPlugin", "v1beta1.DRAPlugin")


class Claim(NamedTuple):
    namespace: str
    name: str
    uid: str


@dataclass(frozen=True)
class Outcome:
    """Of one claim. Each device is a dict of requests, pool, device, cdi_devices and share_id."""

    error: str
    devices: list[dict[str, Any]]


@dataclass(frozen=True)
class HealthList:
    received: float
    faults: dict[str, str | None]
    """For each device: why it is unhealthy, or None."""


def choose_version(offered: Sequence[str], known: Sequence[str]) -> str:
    """The first in the driver's order that the kubelet knows."""
    if not offered:
        raise ValueError("the list of supported versions is empty")
    for version in offered:
        if version in known:
            return version
    raise ValueError(f"none of the versions {list(offered)} is supported")


def highest_number(offered: Sequence[str]) -> tuple[int, ...]:
    """As kubelets of about 1.30 read the list."""
    numbers = [re.fullmatch(r"v?(\d+)\.(\d+)(?:\.(\d+))?", each) for each in offered]
    if not any(numbers):
        raise ValueError(f"none of the versions {list(offered)} is a version number")
    return max(tuple(int(part or 0) for part in each.groups()) for each in numbers if each)


class DraDriver:
    """A connection to one instance of a driver. Made by Kubelet.

    `endpoint` is the driver's socket, and `version` the API version in use.
    """

    def __init__(self, endpoint: Path, version: str) -> None:
        self.endpoint, self.version = endpoint, version
        self._channel = rpc.connect(endpoint)

    def prepare(self, *claims: Claim) -> dict[str, Outcome]:
        """Returns an outcome for each claim's UID, with `error` and `devices`."""
        return {
            uid: Outcome(each.error, list(map(_device, each.devices)))
            for uid, each in self._call("NodePrepareResources", claims).items()
        }

    def unprepare(self, *claims: Claim) -> dict[str, Outcome]:
        answers = self._call("NodeUnprepareResources", claims)
        return {uid: Outcome(each.error, []) for uid, each in answers.items()}

    def health(self, version: str = "v1alpha1") -> Iterator[HealthList]:
        """Yields each health report, with `faults` and `received`, until the stream ends."""
        service = health_pb.DESCRIPTOR.services_by_name["DRAResourceHealth"]
        watch = rpc.method(self._channel, service, "NodeWatchResources", _stamp, version)
        try:
            for received, data in watch(health_pb.NodeWatchResourcesRequest()):
                devices = health_pb.NodeWatchResourcesResponse.FromString(data).devices
                faults = {
                    d.device.device_name: None if d.health == health_pb.HEALTHY else d.message
                    for d in devices
                }
                yield HealthList(received, faults)
        except grpc.RpcError:
            return

    def _close(self) -> None:
        self._channel.close()

    def _call(self, method: str, claims: Sequence[Claim]) -> Any:
        service = pb.DESCRIPTOR.services_by_name["DRAPlugin"]
        package = f"k8s.io.kubelet.pkg.apis.dra.{self.version.partition('.')[0]}"
        request = getattr(pb, f"{method}Request")(claims=[claim._asdict() for claim in claims])
        try:
            answers = rpc.method(self._channel, service, method, None, package)(
                request, timeout=45
            ).claims
        except (grpc.RpcError, ValueError) as error:
            raise Refused(
                error.details() if isinstance(error, grpc.RpcError) else "closed"
            ) from None
        if set(answers) != {claim.uid for claim in claims}:
            raise Refused("the reply does not have exactly the claims that were asked for")
        return answers


def _device(device: pb.Device) -> dict[str, Any]:
    return {
        "requests": device.request_names,
        "pool": device.pool_name,
        "device": device.device_name,
        "cdi_devices": device.cdi_device_ids,
        "share_id": device.share_id,
    }


def _stamp(data: bytes) -> tuple[float, bytes]:
    return time.perf_counter(), data
