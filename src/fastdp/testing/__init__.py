"""A kubelet stand-in and a fake GPU tree, for testing plugins without a cluster or hardware."""

from fastdp.testing.client import Allocation, DeviceList, Refused
from fastdp.testing.kubelet import Kubelet
from fastdp.testing.tree import FakeGpu, FakeTree

__all__ = ["Allocation", "DeviceList", "FakeGpu", "FakeTree", "Kubelet", "Refused"]
