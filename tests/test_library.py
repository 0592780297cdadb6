import sys
import textwrap

import pytest

import fastdp
from fastdp.testing import Refused

from harness import REPO, healthy, listed

WIDGET = "example.com/widget"


def serve(node, code):
    """Runs `code`, which defines `plugin`, as a user's program."""
    program = f"""
import fastdp, pathlib
root = pathlib.Path({str(node.tree.root)!r})
{textwrap.dedent(code)}
fastdp.serve(plugin, device_plugin_path={str(node.kubelet.device_plugin_path)!r})
"""
    return node.spawn([sys.executable, "-c", program])


def test_the_example(node, tmp_path):
    (tmp_path / "widget0").touch()
    example = REPO / "examples/widgets.py"
    plugin = node.spawn([sys.executable, example, tmp_path, node.kubelet.device_plugin_path])
    node.kubelet.wait_for(WIDGET, healthy("widget0"))
    (tmp_path / "widget1").touch()
    node.kubelet.restart()
    node.kubelet.wait_for(WIDGET, healthy("widget0", "widget1"))
    allocation = node.kubelet.allocate(WIDGET, ["widget1"])
    assert allocation.nodes == [fastdp.Node(tmp_path / "widget1")]
    assert [(tmp_path / f"widget{n}").read_text() for n in (0, 1)] == ["", "reset\n"]
    assert plugin.stop() == 0
    assert node.sockets() == []


def test_polling_faults_shares_and_a_failing_hook(node):
    status = node.tree.root / "status"
    status.write_text("")
    plugin = serve(
        node,
        f"""
        def scan():
            fault = (root / "status").read_text()
            mounts = [fastdp.Mount("/opt/lib", "/lib/w")]
            return [fastdp.Device("w", ids=["a", "b"], mounts=mounts, numa_node=0, fault=fault)]
        plugin = fastdp.Plugin("{WIDGET}", scan, rescan_period=0.01, pre_start=lambda _: 1 / 0)
        """,
    )
    assert node.kubelet.wait_for(WIDGET, healthy("a", "b")).numa_nodes == {"a": 0, "b": 0}
    with pytest.raises(Refused, match="pre-start failed: division by zero"):
        node.kubelet.allocate(WIDGET, ["a"])
    status.write_text("too\nhot")
    node.kubelet.wait_for(WIDGET, listed({"a": False, "b": False}))
    plugin.wait_for_log("w is unhealthy: too\\nhot")
    status.unlink()
    plugin.wait_for_log("keeping the last good state")
    status.write_text("")
    node.kubelet.wait_for(WIDGET, healthy("a", "b"))


def test_a_dying_thread_ends_the_process(node):
    plugin = serve(
        node,
        f"""
        def scan():
            if (root / "bug").exists():
                raise SystemExit("a bug")
            return []
        plugin = fastdp.Plugin("{WIDGET}", scan, watch=[root])
        """,
    )
    node.kubelet.wait_for(WIDGET)
    (node.tree.root / "bug").touch()
    assert plugin.wait() == 1
    assert "a bug" in plugin.log
    assert node.sockets() == []


@pytest.mark.parametrize(
    ("resource", "options", "message"),
    [
        ("widget", {}, "not a resource name"),
        (WIDGET, {"policy": "best"}, "policy"),
        (WIDGET, {"watch": "/dev"}, "list of paths"),
        (WIDGET, {"rescan_period": 0}, "rescan_period"),
    ],
)
def test_bad_arguments(resource, options, message):
    with pytest.raises(fastdp.Error, match=message):
        fastdp.Plugin(resource, list, **options)


def test_a_device_takes_values_as_sysfs_and_pathlib_give_them():
    assert fastdp.Device("a", numa_node=-1).numa_node is None
    device = fastdp.Device("a", numa_node="1\n", env={"A": REPO})
    assert (device.numa_node, device.env) == (1, {"A": str(REPO)})


@pytest.mark.parametrize("wrong", [{"nodes": ["/dev/a"]}, {"mounts": [REPO]}, {"ids": range(2)}])
def test_a_wrong_type_is_refused_before_a_pod_meets_it(wrong):
    with pytest.raises(TypeError, match=r"device 'a': .* is not a (Node|Mount|str)"):
        fastdp.Device("a", **wrong)


def test_a_bad_first_scan_is_the_callers_error(kubelet):
    plugin = fastdp.Plugin(WIDGET, lambda: [fastdp.Device("a"), fastdp.Device("b", ids=["a"])])
    with pytest.raises(fastdp.Error, match="two devices have the ID 'a'"):
        fastdp.serve(plugin, device_plugin_path=kubelet.device_plugin_path)
