"""The stand-in's plugin watcher, against plugins that say odd things."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fastdp.api import registration_pb2 as pb
from fastdp.api import rpc
from fastdp.testing import Kubelet

from harness import until


class Plugin:
    def __init__(self, kubelet, socket, versions, kind="DRAPlugin"):
        self._info = pb.PluginInfo(type=kind, name="a.io", supported_versions=versions)
        self._statuses = queue.Queue()
        service = pb.DESCRIPTOR.services_by_name["Registration"]
        self.server = grpc.server(ThreadPoolExecutor(1), [rpc.handler(service, self)])
        self.server.add_insecure_port(rpc.target(kubelet.root / socket))
        self.server.start()
        self.path = (kubelet.root / socket).rename(kubelet.root / "plugins_registry" / socket)
        self.error = self._statuses.get(timeout=20).error

    def GetInfo(self, _request, _context):
        return self._info

    def NotifyRegistrationStatus(self, status, _context):
        self._statuses.put(status)
        return pb.RegistrationStatusResponse()


@pytest.mark.parametrize(
    ("versions", "kind", "error"),
    [
        ([], "DRAPlugin", "is empty"),
        (["v9.DRAPlugin"], "DRAPlugin", "none of the versions ['v9.DRAPlugin']"),
        (["v1"], "DevicePlugin", "none of the versions"),
        (["1.0.0"], "CSIPlugin", "no handler"),
    ],
)
def test_refusals_carry_their_reason(kubelet, versions, kind, error):
    assert error in Plugin(kubelet, "a.sock", versions, kind).error
    assert kubelet.drivers("a.io") == []


def test_picks_in_the_drivers_order_and_deregisters(kubelet):
    plugin = Plugin(kubelet, "a.sock", ["v9.DRAPlugin", "v1beta1.DRAPlugin", "v1.DRAPlugin"])
    assert (plugin.error, kubelet.wait_for_driver("a.io").version) == ("", "v1beta1.DRAPlugin")
    plugin.path.unlink()
    until(lambda: not kubelet.drivers("a.io"))


def test_the_older_rule():
    with Kubelet(dra_versions=None) as kubelet:
        offers = [["v1.DRAPlugin"], ["1.0.0", "1.9.0"], ["1.9.0"], ["1.10.0"]]
        plugins = [Plugin(kubelet, f"{n}.sock", versions) for n, versions in enumerate(offers)]
        assert [bool(each.error) for each in plugins] == [True, False, True, False]
        assert [each.version for each in kubelet.drivers("a.io")] == ["1.10.0"]
