"""The image that the Dockerfile builds, run by the manifest in a real cluster."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import I915, Process

NON_ROOT = {"runAsUser": 65534, "runAsGroup": 65534}


def test_the_manifest_rolls_forward_and_back(cluster):
    cluster.tree.plug()
    cluster.deploy(cluster.manifest())
    cluster.wait_for(1, capacity=1)
    cluster.run_pod("before")
    assert cluster.sh("before", "ls /dev/dri").split() == ["by-path", "card0", "renderD128"]
    assert cluster.sh("before", "echo $FASTDP_RENDER_NODES") == "/dev/dri/renderD128"

    for count, verb in enumerate(["restart", "undo"], 2):
        (old,) = cluster.plugin_pods()
        cluster.rollout(verb)
        (new,) = cluster.plugin_pods()
        assert new["metadata"]["uid"] != old["metadata"]["uid"]
        cluster.tree.plug()  # the node's status lags, so only a new count shows that all is well
        cluster.wait_for(count, capacity=count)
        cluster.run_pod(f"after-{verb}")
    assert cluster.undisturbed("before")


def test_the_image_is_slim_and_the_pod_has_no_privileges(cluster):
    cluster.tree.plug()
    cluster.deploy(cluster.manifest())
    inside = cluster.in_plugin
    status = inside("cat", "/proc/1/status")
    assert "CapEff:\t0000000000000000" in status
    assert "Seccomp:\t2" in status
    assert inside("sh", "-c", "command -v cc gcc pip; ls /var/run/secrets 2>&-; true") == ""
    imports = inside("sh", "-c", "PYTHONVERBOSE=1 fastdp list --dev-root /host/dev 2>&1")
    assert "cli/__pycache__/listing" in imports
    assert "could not create" not in imports  # which it says of byte-code that it had to compile
    assert "Arc A770" in imports


def intels_pod(cluster):
    """Only the mounts and limits of Intel's own DaemonSet. The fake sysfs is its /sys/class/drm."""
    manifest = cluster.manifest()
    del manifest["spec"]["updateStrategy"]
    pod = manifest["spec"]["template"]["spec"]
    paths = {"dri": "/dev/dri", "sockets": "/var/lib/kubelet/device-plugins", "cdi": "/var/run/cdi"}
    pod["volumes"] = [
        {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
        for name, path in paths.items()
    ]
    for key in ("env", "ports", "livenessProbe", "readinessProbe"):
        del pod["containers"][0][key]
    pod["containers"][0] |= {
        "args": ["-enable-monitoring", "-allocation-policy=packed", "-v=2"],
        "resources": {
            "requests": {"cpu": "40m", "memory": "45Mi"},
            "limits": {"cpu": "100m", "memory": "90Mi"},
        },
        "volumeMounts": [
            {"name": name, "mountPath": path, "readOnly": name == "dri"}
            for name, path in paths.items()
        ],
    }
    return manifest


def test_takes_over_from_a_plugin_with_intels_ids(cluster):
    cluster.tree.plug(), cluster.tree.plug()
    predecessor = f"""
import fastdp
card0 = fastdp.Device("card0-0", nodes=[fastdp.Node("/dev/dri/card0")])
fastdp.serve(fastdp.Plugin("{I915}", lambda: [card0]))
"""
    cluster.processes.append(Process([sys.executable, "-c", predecessor]))
    cluster.wait_for(1, capacity=1)
    cluster.run_pod("old")
    cluster.processes[0].stop()

    cluster.deploy(intels_pod(cluster))
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("new")
    assert cluster.sh("new", "echo /dev/dri/card*") == "/dev/dri/card1"  # packed, yet not card0
    assert cluster.undisturbed("old")
    cluster.run_pod("monitor", {"gpu.intel.com/monitoring": 1})
    assert cluster.sh("monitor", "echo /dev/dri/card*") == "/dev/dri/card0 /dev/dri/card1"


def test_intels_pod_is_mounted_afresh_after_the_last_gpu(cluster):
    gpu = cluster.tree.plug()
    cluster.deploy(intels_pod(cluster))
    cluster.wait_for(1, capacity=1)
    first = cluster.follow_plugin_log()
    cluster.tree.unplug(gpu)
    cluster.wait_for(0)
    cluster.tree.plug()
    cluster.wait_for(1)
    first.wait_for_log("is dead, and a GPU is back")
    cluster.run_pod("after")


def test_by_path_mounts_come_late_and_skip_a_dangling_link(cluster):
    (cluster.tree.root / "sys/devices").mkdir()
    cluster.deploy(cluster.manifest(), "--resource", I915, "--bypath=single")
    gpu = cluster.tree.plug(card=1)
    dangling = f"pci-{gpu.address}-platform-simple-framebuffer.0-card"
    gpu.links[0].with_name(dangling).symlink_to("../card0")
    cluster.wait_for(1, capacity=1)
    cluster.run_pod("pod")
    assert cluster.sh("pod", "ls /dev/dri/by-path").split() == [link.name for link in gpu.links]


def test_by_path_links(cluster):
    cluster.tree.plug(), cluster.tree.plug()
    cluster.deploy(cluster.manifest())
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("pod", **NON_ROOT)
    resolved = cluster.sh("pod", "for link in /dev/dri/by-path/*; do realpath $link; done")
    assert resolved.split() == ["/dev/dri/card0", "/dev/dri/renderD128"]


def test_cdi_lets_a_non_root_pod_open_its_gpu(cluster):
    os.chown(cluster.tree.plug().nodes[1], 0, 106)
    cluster.deploy(cluster.manifest(), "--shared-dev-num=2")
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("plain", **NON_ROOT)
    assert "Permission denied" in cluster.sh("plain", "cat /dev/dri/renderD128")

    cluster.deploy(cluster.manifest(), "--shared-dev-num=2", "--cdi", "--cdi-render-group")
    cluster.run_pod("cdi", **NON_ROOT)
    assert "106" in cluster.sh("cdi", "id -G").split()
    # No driver is behind the node, so an open that is allowed ends in ENXIO.
    assert "No such device" in cluster.sh("cdi", "cat /dev/dri/renderD128")


def test_cdi_survives_wiped_specs_and_new_numbers(cluster):
    gpu = cluster.tree.plug()
    cluster.deploy(cluster.manifest(), "--cdi")
    cluster.wait_for(1, capacity=1)
    cluster.run_pod("pod")
    assert cluster.sh("pod", "echo /dev/dri/r*") == "/dev/dri/renderD128"

    cluster.undeploy()
    for spec in Path("/var/run/cdi").iterdir():
        spec.unlink()
    cluster.tree.unplug(gpu)
    cluster.tree.plug(render=133)
    cluster.deploy(cluster.manifest(), "--cdi")
    container = cluster.pod("pod")["containerStatuses"][0]["containerID"].partition("//")[2]
    subprocess.run(
        ["ctr", "tasks", "kill", container], check=True
    )  # it restarts with the old reply
    cluster.until(lambda: cluster.pod("pod")["containerStatuses"][0]["restartCount"] == 1)
    cluster.until(lambda: cluster.pod("pod")["containerStatuses"][0]["ready"])
    assert cluster.sh("pod", "echo /dev/dri/r* $FASTDP_RENDER_NODES").split() == 2 * [
        "/dev/dri/renderD133"
    ]


def test_a_read_only_cdi_directory(cluster):
    cluster.tree.plug()
    cluster.deploy(cluster.manifest(), "--cdi", "--cdi-dir=/unmounted")  # The root is read-only.
    cluster.wait_for(1, capacity=1)
    cluster.run_pod("pod")
    assert cluster.sh("pod", "echo /dev/dri/r*") == "/dev/dri/renderD128"
    assert "Read-only file system" in cluster.plugin_log()


def test_a_path_device_from_a_config_file(cluster):
    cluster.tree.plug()
    subprocess.run(["mknod", "/dev/fuse", "c", "1", "3"], check=True)
    shutil.copytree("examples", cluster.tree.root / "config")
    mounts = {"/etc/fastdp": f"{cluster.tree.root}/config"}
    try:
        cluster.deploy(cluster.manifest(), "--config=/etc/fastdp/fuse.yaml", mounts=mounts)
        cluster.wait_for(10, resource="squat.ai/fuse")
        cluster.run_pod("pod", {"squat.ai/fuse": 1})
        assert cluster.sh("pod", "cat /dev/fuse && echo opened") == "opened"
    finally:
        os.unlink("/dev/fuse")
