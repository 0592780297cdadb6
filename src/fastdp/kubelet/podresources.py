"""Asks the kubelet which containers hold which devices.

The answer leaves out init containers, and may lack any pod just after the kubelet has started.
"""

import os
from typing import NamedTuple

import grpc

from fastdp.allocations.reading import DraDevice
from fastdp.api import rpc
from fastdp.inventory.terms import Holder
from fastdp.model import Container, Error, Pod

_TIMEOUT = 4.0  # A command may be waiting for the answer.


class Pods(NamedTuple):
    holders: list[Holder]
    claim_users: dict[DraDevice, list[Container]]
    names: set[Pod]  # Those without devices too.


def read(kubelet_root: str) -> Pods:
    if not os.path.exists(path := f"{kubelet_root}/pod-resources/kubelet.sock"):
        raise Error(f"there is no {path}")
    from fastdp.api import podresources_pb2 as pb  # The start need not wait for this.

    service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
    try:
        with rpc.connect(path) as channel:
            reply = rpc.method(channel, service, "List")(
                pb.ListPodResourcesRequest(), timeout=_TIMEOUT
            )
    except grpc.RpcError as error:
        raise Error(f"{path}: {error.code().name}") from None
    pods = Pods([], {}, {Pod(each.namespace, each.name) for each in reply.pod_resources})
    for pod in reply.pod_resources:
        for container in pod.containers:
            who, ids = Container(pod.namespace, pod.name, container.name), dict[str, set[str]]()
            for each in container.devices:  # A resource may have an entry for each ID.
                ids.setdefault(each.resource_name, set()).update(each.device_ids)
            for resource, own in ids.items():
                holder = Holder(_key(who, resource), resource, tuple(sorted(own)), (who,))
                pods.holders.append(holder)
            for claim in container.dynamic_resources:
                for each in claim.claim_resources:
                    device = pod.namespace, claim.claim_name, each.driver_name, each.device_name
                    pods.claim_users.setdefault(device, []).append(who)
    return pods


def is_only_listed(holder: Holder) -> bool:
    """Whether only this record has shown the holder, as when the checkpoint cannot be written."""
    return any(holder.key == _key(who, holder.plugin) for who in holder.containers)


def _key(who: Container, resource: str) -> str:
    return "/".join([*who, resource])
