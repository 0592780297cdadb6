"""A kubelet stand-in and a fake GPU tree, for testing plugins without a cluster or hardware."""

from fastdp.testing.client import Allocation, DeviceList, Refused
from fastdp.testing.dra import Claim, DraDriver
from fastdp.testing.kubelet import Kubelet
from fastdp.testing.tree import FakeGpu, FakeTree

__all__ = [
    "Allocation",
    "Claim",
    "DeviceList",
    "DraDriver",
    "FakeGpu",
    "FakeTree",
    "Kubelet",
    "Refused",
]
