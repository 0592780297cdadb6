"""Asks the kubelet which containers hold which devices.

The answer leaves out init containers, and may lack any pod just after the kubelet has started.
"""

import errno
import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import grpc

from fastdp.allocations.reading import DraDevice
from fastdp.api import rpc
from fastdp.inventory.terms import Holder
from fastdp.kubelet.sockets import try_connect
from fastdp.model import Container, Error, Pod

_TIMEOUT = 4.0  # A command may be waiting for the answer.


class Pods(NamedTuple):
    holders: list[Holder]
    claim_users: dict[DraDevice, list[Container]]
    names: set[Pod]  # Those without devices too.
    claims: dict[tuple[str, str], set[str]]  # The pods' names, even before a claim is prepared.
    cdi_names: set[str]  # Those that Prepare has given it.


def digest(ids: Iterable[str]) -> int:
    """Equal for the same IDs in any order, and 0 for none. A set of them could take 20 MiB."""
    return sum(map(hash, ids))


def allocatable(kubelet_root: str) -> dict[str, int]:
    """The digest of the healthy IDs that the kubelet has, by resource. Raises Error."""
    found: dict[str, int] = {}
    for each in _call(kubelet_root, "GetAllocatableResources").devices:
        found[each.resource_name] = found.get(each.resource_name, 0) + digest(each.device_ids)
    return found


def is_down(kubelet_root: str) -> bool:
    """A kubelet that has stopped leaves its socket behind."""
    return try_connect(_socket(kubelet_root)) == errno.ECONNREFUSED


def read(kubelet_root: str) -> Pods:
    reply = _call(kubelet_root, "List")
    pods = Pods([], {}, {Pod(each.namespace, each.name) for each in reply.pod_resources}, {}, set())
    for pod in reply.pod_resources:
        for container in pod.containers:
            who, ids = Container(pod.namespace, pod.name, container.name), dict[str, set[str]]()
            for each in container.devices:  # A resource may have an entry for each ID.
                ids.setdefault(each.resource_name, set()).update(each.device_ids)
            for resource, own in ids.items():
                holder = Holder(_key(who, resource), resource, tuple(sorted(own)), (who,))
                pods.holders.append(holder)
            for claim in container.dynamic_resources:
                pods.claims.setdefault((pod.namespace, claim.claim_name), set()).add(pod.name)
                for each in claim.claim_resources:
                    pods.cdi_names.update(device.name for device in each.cdi_devices)
                    device = pod.namespace, claim.claim_name, each.driver_name, each.device_name
                    pods.claim_users.setdefault(device, []).append(who)
    return pods


def is_only_listed(holder: Holder) -> bool:
    """Whether only this record has shown the holder, as when the checkpoint cannot be written."""
    return any(holder.key == _key(who, holder.plugin) for who in holder.containers)


def _socket(kubelet_root: str) -> str:
    return f"{kubelet_root}/pod-resources/kubelet.sock"


def _call(kubelet_root: str, method: str) -> Any:
    if not os.path.exists(path := _socket(kubelet_root)):
        raise Error(f"there is no {path}")
    from fastdp.api import podresources_pb2 as pb  # The start need not wait for this.

    service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
    deadline = time.monotonic() + _TIMEOUT
    with rpc.connect(path) as channel:
        while True:
            try:
                return rpc.method(channel, service, method)(b"", timeout=_TIMEOUT)
            except grpc.RpcError as error:
                # The kubelet allows all its clients together a burst of ten calls.
                is_throttled = "rate limit" in str(error.details())
                if not is_throttled or time.monotonic() > deadline:
                    raise Error(f"{path}: {error.code().name}") from None
                time.sleep(0.1)


def _key(who: Container, resource: str) -> str:
    return "/".join([*who, resource])
