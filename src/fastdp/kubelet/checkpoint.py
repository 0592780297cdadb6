"""Reads the Allocate replies that the kubelet keeps, and replays whenever a container starts.

Its pod resources API would not do: that leaves out init containers, which run again after a reboot.
"""

import base64
import json

from google.protobuf.message import DecodeError

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.host import files
from fastdp.model import Error

_MAX_BYTES = 16 << 20


def replayed_mounts(device_plugin_path: str) -> set[str]:
    """Their host paths. The format is the kubelet's own, so anything unexpected raises Error."""
    path = f"{device_plugin_path}/kubelet_internal_checkpoint"
    try:
        entries = json.loads(files.read_bytes(path, _MAX_BYTES))["Data"]["PodDeviceEntries"]
        replies = (base64.b64decode(entry["AllocResp"] or "") for entry in entries or ())
        return {
            mount.host_path
            for reply in replies
            for mount in pb.ContainerAllocateResponse.FromString(reply).mounts
        }
    except (ValueError, KeyError, TypeError, DecodeError):
        raise Error(f"{path}: not in the format that fastdp knows") from None
