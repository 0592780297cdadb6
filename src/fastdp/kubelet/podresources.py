"""Asks the kubelet which containers hold which devices."""

from typing import NamedTuple

import grpc

from fastdp.api import podresources_pb2 as pb
from fastdp.api import rpc
from fastdp.kubelet import sockets
from fastdp.model import Container, Error


class Held(NamedTuple):
    container: Container
    ids: dict[str, list[str]]  # by resource
    claims: dict[str, set[str]]  # the DRA devices of each claim, by its name


def list_held(kubelet_root: str) -> list[Held]:
    path = f"{kubelet_root}/pod-resources/kubelet.sock"
    if sockets.identity(path) is None:
        raise Error(f"there is no {path}")
    service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
    try:
        with rpc.connect(path) as channel:
            pods = rpc.method(channel, service, "List")(pb.ListPodsRequest(), timeout=10).pods
    except grpc.RpcError as error:
        raise Error(f"{path}: {error.code().name}") from None
    found = []
    for pod in pods:
        for container in pod.containers:
            held = Held(Container(pod.namespace, pod.name, container.name), {}, {})
            for each in container.devices:  # one entry for each NUMA node, or even each ID
                held.ids.setdefault(each.resource, []).extend(each.ids)
            for claim in container.claims:
                held.claims.setdefault(claim.name, set()).update(d.device for d in claim.devices)
            if held.ids or held.claims:
                found.append(held)
    return found
