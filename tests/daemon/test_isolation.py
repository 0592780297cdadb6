"""One slow or failing thing costs only itself, and never makes the kubelet's view wrong."""

import fcntl
import json
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from fastdp.testing import Refused
from fastdp.testing.client import Client

from fakes import on_a_disk_that_can_hang
from harness import FASTDP, I915, Queried, fetch, free_port, healthy, listed, refusal, until

QUICKLY = "--health-period", "10ms", "--health-hold-down", 0


class SmallDisk:
    """A tmpfs over a directory, in the namespaces of `under`."""

    def __init__(self, node, uevents, name):
        folder = node.tree.root / name
        folder.mkdir()
        script = f"mount -t tmpfs -o size=64k small {folder} && echo mounted >&2 && exec cat"
        holder = node.spawn(
            [*uevents.inside, "unshare", "-m", "sh", "-c", script], stdin=subprocess.PIPE
        )
        holder.wait_for_log("mounted")
        self.under = ["nsenter", "--preserve-credentials", "-U", "-n", "-m", "-t", holder.pid]
        self.path = Path(f"/proc/{holder.pid}/root{folder}")

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            (self.path / "filler").write_bytes(bytes(1 << 20))

    def free(self):
        (self.path / "filler").unlink()


def test_a_wedge_is_not_held_up_by_a_burst_of_vfs(node, uevents):
    gpu, pf = node.tree.plug(), node.tree.plug(vfs=0)
    daemon = node.start(under=uevents.inside)
    node.kubelet.wait_for(I915)
    daemon.freeze()
    (pf.sysfs / "sriov_numvfs").write_text("128\n")
    for number in range(128):
        node.tree.plug(pf=pf, render=1000 + number)
    uevents.about_card("change", gpu, "WEDGED=rebind")
    daemon.thaw()
    node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == 128 < len(devices.health))
    # The wedge comes with the VFs or before them, and not after a scan for each VF.
    assert len(node.kubelet.lists(I915)) <= 4


def test_a_wedge_just_after_a_rebind_that_is_yet_to_be_read_counts(node, uevents):
    gpu = node.tree.plug()
    daemon = node.start(under=uevents.inside)
    node.kubelet.wait_for(I915)
    daemon.freeze()
    gpu.nodes[0].chmod(0o600)
    gpu.nodes[0].unlink(), gpu.nodes[0].touch()
    uevents.about_card("change", gpu, "WEDGED=rebind")
    node.tree.plug()
    daemon.thaw()
    node.kubelet.wait_for(I915, listed({"card0-0": False, "card1-0": True}))
    daemon.wait_for_log("wedged")


def test_a_hung_state_disk_delays_no_news(node, uevents):
    wedged, lost, _ = (node.tree.plug() for _ in range(3))
    node.command, hang = (
        on_a_disk_that_can_hang(node.tree.root / "state"),
        node.touch("/state.hang"),
    )
    daemon = node.start(under=uevents.inside)
    node.kubelet.wait_for(I915)
    uevents.about_card("change", wedged, "WEDGED=rebind")
    daemon.wait_for_log("the disk hangs")
    node.tree.unplug(lost)
    node.kubelet.wait_for(I915, healthy("card2-0"))
    node.tree.plug(lost.address)
    node.kubelet.wait_for(I915, healthy("card1-0", "card2-0"))
    hang.unlink()
    until((node.tree.root / f"state/wedged/{wedged.address}.json").exists)


@pytest.mark.parametrize("trouble", ["hang", "fail"])
def test_a_bad_state_disk_fails_no_pod_and_starts_none_without_its_links(node, trouble):
    gpu, _ = node.tree.plug(), node.tree.plug()
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    node.start("--bypath", "links")
    node.kubelet.wait_for(I915)
    node.kubelet.allocate(I915, ["card1-0"])
    marker, client = node.touch(f"/state.{trouble}"), Client(node.sockets()[0])
    (mount,) = client.allocate(["card0-0"]).mounts
    with pytest.raises(Refused, match="cannot make by-path links"):
        client.pre_start(["card0-0"])
    client.pre_start(["card1-0"])  # Its links are there already.
    marker.unlink()
    client.pre_start(["card0-0"])
    assert all(Path(mount.host_path, link.name).is_symlink() for link in gpu.links)


def test_a_hung_folder_of_links_holds_up_no_other(node):
    ids = [f"{node.tree.plug().name}-0" for _ in range(9)]
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    node.start("--bypath", "links")
    node.kubelet.wait_for(I915)
    client = Client(node.sockets()[0])
    for each in ids[1:]:
        node.kubelet.allocate(I915, [each])
    node.touch("/state.hang")
    client.allocate(ids[:1])
    with ThreadPoolExecutor() as pool:  # There are as many attempts as fastdp has writers.
        attempts = [pool.submit(client.pre_start, ids[:1]) for _ in range(4)]
    assert all("does not answer" in str(each.exception()) for each in attempts)
    for each in ids[1:]:
        client.pre_start([each])


def test_a_wedge_is_saved_once_the_disk_has_room(node, uevents):
    gpu, disk = node.tree.plug(), SmallDisk(node, uevents, "state")
    daemon = node.start(under=disk.under)
    node.kubelet.wait_for(I915)
    disk.fill()
    uevents.about_card("change", gpu, "WEDGED=rebind")
    daemon.wait_for_log("a restart would forget a wedged GPU")
    disk.free()
    until((disk.path / f"wedged/{gpu.address}.json").exists)
    daemon.stop()
    node.kubelet.restart()
    node.start(under=disk.under)
    assert node.kubelet.wait_for(I915).health == {"card0-0": False}


def test_a_wedge_that_the_old_instance_saves_late_reaches_the_new_one(node, uevents):
    gpu, disk = node.tree.plug(), SmallDisk(node, uevents, "state")
    old = node.start(under=disk.under)
    node.kubelet.wait_for(I915)
    disk.fill()
    uevents.about_card("change", gpu, "WEDGED=rebind")
    old.wait_for_log("a restart would forget a wedged GPU")
    new = node.start(*QUICKLY, under=disk.under)
    new.wait_for_log("is listening")
    disk.free()
    old.stop()
    new.wait_for_log("is unhealthy: the driver declared it wedged")
    node.kubelet.wait_for(I915, listed({"card0-0": False}))


def test_a_kubelet_restart_during_a_shortage_of_descriptors(node):
    node.tree.plug()
    daemon = node.start()
    daemon.wait_for_log("is listening")
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    in_use = psutil.Process(daemon.pid).num_fds()
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (in_use, limits[1]))
    node.kubelet.restart()
    daemon.wait_for_log("cannot register: Too many open files")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_a_log_that_nobody_reads_delays_nothing(node):
    gpu, port = node.tree.plug(), free_port()
    command = [*FASTDP, *map(str, node.flags()), "--query-port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            fcntl.fcntl(daemon.stderr, fcntl.F_SETPIPE_SZ, 4096)
            node.kubelet.wait_for(I915)
            while "log_lines_dropped_total 0" in fetch(port, "/metrics")[1]:
                with pytest.raises(Refused, match="unknown device ID"):  # Each one is logged.
                    node.kubelet.allocate(I915, ["x" * 200_000])
            node.kubelet.restart()
            node.tree.unplug(gpu)
            node.kubelet.wait_for(I915, listed({"card0-0": False}))
            daemon.terminate()
            assert daemon.wait(20) == 0
        finally:
            daemon.kill()


def test_a_shortage_of_descriptors_keeps_every_verdict(node):
    silent, hot, _ = (node.tree.plug() for _ in range(3))
    (silent.sysfs / "config").write_bytes(b"\xff" * 64)
    node.touch("/sys/class/drm/card1/device/hwmon/hwmon0/temp1_input").write_text("120000")
    node.touch("/dev/ttyUSB0")
    serial = "{name: serial, groups: {paths: {path: /dev/tty*}}}"
    daemon = node.start(*QUICKLY, "-health-management", "--resource", I915, "--device", serial)
    node.kubelet.wait_for(I915, healthy("card2-0")), node.kubelet.wait_for("squat.ai/serial")
    daemon.wait_for_log("is listening", 2)

    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    node.touch("/dev/ttyUSB1"), hot.nodes[0].chmod(0o600)
    daemon.wait_for_log("cannot scan for cards")  # That takes as long as ten health polls.
    daemon.wait_for_log("keeping the last good state")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)

    node.kubelet.wait_for("squat.ai/serial", lambda devices: len(devices.healthy) == 2)
    assert {len(each.healthy) for each in node.kubelet.lists("squat.ai/serial")} == {1, 2}
    assert {tuple(each.healthy) for each in node.kubelet.lists(I915)} == {("card2-0",)}


@pytest.mark.parametrize("dra", [False, True])
def test_a_full_cdi_directory_leaves_no_wrong_entry(node, uevents, api, dra):
    gpus, disk = [node.tree.plug(), node.tree.plug()], SmallDisk(node, uevents, "cdi")
    flags = ["--cdi"]
    if dra:
        record = node.touch("/state/claims/gpu.intel.com/uid.json")
        device = {"request": "r", "pool": "n1", "device": "0000-03-00-0-0x56a0", "admin": False}
        device |= dict.fromkeys(("share_id", "millicores", "memory"))
        record.write_text(
            json.dumps({"version": 1, "namespace": "a", "name": "b", "devices": [device]})
        )
        flags = ["--dra", *api.flags]  # The server is out of reach in this namespace.

    def first_gpus_render_node():
        for path in disk.path.glob("*.json"):
            try:
                nodes = json.loads(path.read_text())["devices"][0]["containerEdits"]["deviceNodes"]
            except FileNotFoundError:
                continue
            return os.path.basename(nodes[1]["path"])
        return None

    daemon = node.start(*flags, under=disk.under)
    daemon.wait_for_log("is listening")
    assert first_gpus_render_node() == "renderD128"
    os.link(next(disk.path.glob("*.json")), disk.path / "kept")  # So removing it frees nothing.
    disk.fill()
    daemon.freeze()
    for gpu in gpus:
        node.tree.unplug(gpu)
    node.tree.plug(gpus[0].address, render=129), node.tree.plug(gpus[1].address, render=128)
    daemon.thaw()
    daemon.wait_for_log("No space left")
    assert first_gpus_render_node() is None
    disk.free()
    until(lambda: first_gpus_render_node() == "renderD129")


def test_lost_uevents_are_logged_and_counted(node, uevents):
    node.tree.plug()
    daemon = node.start("--query-port", 5678, "--query-addr", "*", under=uevents.inside)
    node.kubelet.wait_for(I915)
    daemon.freeze()
    for _ in range(3000):  # They take 12 MiB, and the buffer has 8 at most.
        uevents.send("add", node.tree.root / "sys/block/loop0", "block", f"PAD={'x' * 1900}")
    daemon.thaw()
    daemon.wait_for_log("the kernel dropped uevents")
    assert "fastdp_uevent_overflows_total 1.0" in uevents.fetch(5678, "/metrics")


@pytest.mark.parametrize("reply", [{"items": None, "metadata": {}}, {"items": [7], "metadata": 7}])
def test_an_odd_reply_ends_no_feature(node, api, reply):
    answer = api.answer
    api.answer = lambda *call: (200, reply) if call[1] == "/api/v1/pods" else answer(*call)
    node.tree.plug()
    daemon = node.start(*api.flags, "--delete-rejected-pods", "--allocation-check-period", "100ms")
    until(lambda: len(api.calls) > 2)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    assert daemon.log.count("cannot delete rejected pods") == (reply["items"] is not None)


def test_a_stored_fault_with_no_real_time_costs_only_its_record(node):
    gpu = node.tree.plug()
    fault = '{"check": "wedge", "reason": "r", "since": NaN}'
    node.touch(f"/state/wedged/{gpu.address}.json").write_text(
        f'{{"version": 1, "boot_id": "", "node": [1, 2], "faults": [{fault}]}}'
    )
    queried = Queried(node)
    assert queried.json("devices")[0]["healthy"]
    queried.daemon.wait_for_log("is damaged")


def test_too_many_ids_are_refused_before_any_is_made(node):
    node.touch(*(f"/dev/x{number}" for number in range(32)))
    group = "resources: {{name: a.b/c, groups: {{count: {}, paths: {{path: /dev/x*}}}}}}".format
    daemon = node.start("--config", node.configure(group(1)))
    node.kubelet.wait_for("a.b/c")
    before = psutil.Process(daemon.pid).memory_info().rss
    node.configure(group(50_000))
    daemon.wait_for_log("a list of 1600000 IDs could pass the kubelet's limit")
    with open(f"/proc/{daemon.pid}/status") as status:
        peak = int(next(line for line in status if line.startswith("VmHWM")).split()[1]) << 10
    assert peak < before * 1.2


def test_a_list_that_outgrows_the_limit_keeps_what_fits(node):
    node.touch("/dev/x0")
    daemon = node.start("--device", "{name: x, groups: {count: 40000, paths: {path: /dev/x*}}}")
    first = node.kubelet.wait_for("squat.ai/x").healthy
    node.touch("/dev/x1")
    daemon.wait_for_log("a list of 80000 IDs")
    assert node.kubelet.allocate("squat.ai/x", first[:1]).nodes


def test_a_dummy_file_with_too_many_devices_is_not_parsed(node):
    file = node.touch("/d.json")
    file.write_text("[" + "{}," * 2_000_000)
    assert "more devices" in refusal(*node.flags(), "--resource", "a.b/c", "--dummy-devices", file)


def test_a_cordon_takes_effect_on_a_full_disk(node, uevents):
    disk = SmallDisk(node, uevents, "state")
    node.tree.plug(), node.start(under=disk.under)
    node.kubelet.wait_for(I915)
    until(lambda: list(disk.path.glob("roster-v1/*.json")) and (disk.path / "cordon-v1").exists())
    disk.fill()
    command = node.spawn([*disk.under, *FASTDP, "cordon", "card0", "--reason=fan", *node.flags()])
    assert command.wait() == 0
    assert "the reason is not saved" in command.log
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
