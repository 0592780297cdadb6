"""Reads the Allocate replies that the kubelet keeps, and replays whenever a container starts.

It is the one record that has init containers, and that is whole while the kubelet starts. A pod
that has ended stays in it until the kubelet has listed its pods and then got a device list.
"""

import binascii
import json
import os
import re
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.host import Host, files
from fastdp.inventory.terms import Holder
from fastdp.model import Container, Error

FILE = "kubelet_internal_checkpoint"
_MAX_BYTES = 16 << 20


class Checkpoint(NamedTuple):
    holders: list[Holder]  # Their pods are known only by UID.
    lists: dict[str, str] | None  # Each resource's healthy IDs, one on each line.


def read(device_plugin_path: str, host: Host) -> Checkpoint:
    """The format is the kubelet's own, so anything unexpected raises Error."""
    path = f"{device_plugin_path}/{FILE}"
    if not os.path.lexists(path) and os.path.lexists(f"{device_plugin_path}/kubelet.sock"):
        return Checkpoint([], None)  # This kubelet has never had a device plugin.
    try:
        data = json.loads(files.read_bytes(path, _MAX_BYTES).decode())["Data"]
        lists = (data["RegisteredDevices"] or {}).items()
        return Checkpoint(
            [_holder(entry, host) for entry in data["PodDeviceEntries"] or ()],
            {name: "\n".join(map(str, ids or ())) for name, ids in lists},
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, DecodeError):
        raise Error(f"{path}: not in the format that fastdp knows") from None


def _holder(entry: dict[str, Any], host: Host) -> Holder:
    uid, container, resource = (str(entry[k]) for k in ("PodUID", "ContainerName", "ResourceName"))
    reply = pb.ContainerAllocateResponse.FromString(binascii.a2b_base64(entry["AllocResp"] or ""))
    paths = [each.host_path for each in reply.devices] + [each.host_path for each in reply.mounts]
    texts = [
        *reply.envs,
        *reply.envs.values(),
        *reply.annotations.values(),
        *(d.name for d in reply.cdi_devices),
        *(os.path.basename(m.container_path) for m in reply.mounts if m.host_path == os.devnull),
    ]
    words = (word for text in texts for word in re.split("[,=]", text))
    return Holder(
        key=f"{uid}/{container}/{resource}",
        plugin=resource,
        ids=tuple(sorted({str(each) for ids in entry["DeviceIDs"].values() for each in ids})),
        containers=(Container("", uid, container),),
        mentions=frozenset(map(host.node_path, [*paths, *words])),
    )
