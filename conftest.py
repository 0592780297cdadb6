"""Fixtures for the tests and the benchmarks."""

import os
import tempfile

import pytest
from hypothesis import settings

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # our children only exec

from fastdp.testing import FakeTree, Kubelet

from fakes import ApiServer, PodResources
from harness import Node, Uevents
from healing import open_ward
from mig_node import MigNode
from nvidia_node import Nvidia

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def tree():
    # In memory where that is possible, as a real /dev is.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="tree", dir=memory) as root:
        yield FakeTree(root)


@pytest.fixture
def kubelet():
    with Kubelet() as kubelet:
        yield kubelet


@pytest.fixture
def node(tree, kubelet):
    node = Node(tree, kubelet)
    yield node
    node.close()


@pytest.fixture
def ward(tree):
    with open_ward(tree) as ward:
        yield ward


@pytest.fixture
def nvidia(tree, tmp_path, monkeypatch):
    """NVIDIA's driver, with no GPU yet.

    Every daemon that the test starts finds its library, as under NVIDIA's runtime. It finds the
    driver's other files only with `--nvidia-driver-root`.
    """
    nvidia = Nvidia(tree, tmp_path / "driver")  # /dev/shm may forbid loading a library.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvidia.folder))
    monkeypatch.setenv("NVIDIA_DRIVER_ROOT", str(tmp_path))  # This machine may have a real one.
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return nvidia


@pytest.fixture
def mig(node, api, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return MigNode(node, api, Nvidia(node.tree, tmp_path / "host"))


@pytest.fixture
def uevents(node):
    uevents = Uevents(node)
    if not uevents.available:
        assert not os.environ.get("CI"), "CI must be able to make user namespaces"
        pytest.skip("this user may not make user namespaces")
    return uevents


@pytest.fixture
def pod_resources(kubelet):
    pod_resources = PodResources(kubelet)
    yield pod_resources
    pod_resources.server.stop(None)


@pytest.fixture
def api(tree):
    api = ApiServer(tree.root)
    yield api
    api.close()
