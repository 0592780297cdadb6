"""`make soak`: everything at once. A round is 100 plug events and a kubelet restart."""

import collections
import contextlib
import fcntl
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.testing import Kubelet, Refused

from fakes import on_a_disk_that_can_hang
from harness import FASTDP, I915, Node, until

ROUNDS = int(os.environ.get("SOAK_ROUNDS", 1000))
SHARES, VFS = 10, 32
# It runs in the daemon's private network namespace, and prints a byte for each scrape.
SCRAPER = """
import contextlib, http.client, socket, fcntl, struct, time
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # ip link set lo up
for number in range(120_000):
    time.sleep(0.01)
    with contextlib.suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection("127.0.0.1", 5678 + number % 2)
        connection.request("GET", "/metrics")
        print(end="." * (b"fastdp_device_healthy" in connection.getresponse().read()), flush=True)
"""


@contextlib.contextmanager
def constantly(work):
    """Yields a list that grows with each success."""
    done, successes = threading.Event(), []

    def loop():
        while not done.wait(0.005):
            with contextlib.suppress(Refused):
                successes.append(bool(work()))

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield successes
    finally:
        done.set()
        thread.join()


class Soak:
    """A device plugin in private namespaces, and a DRA driver for the same GPUs outside them.

    The driver has a kubelet of its own, or one of the two would withhold every GPU.
    """

    def __init__(self, node, uevents, api, other_kubelet):
        self.other_kubelet = other_kubelet
        self.node, self.uevents, self.api, self.random = node, uevents, api, random.Random(7)
        self.steady, self.wedged, *self.gpus = (node.tree.plug() for _ in range(8))
        self.pf, self.vfs = node.tree.plug("0000:70:00.0", card=70, render=170, vfs=VFS), []
        self.ports, self.events = itertools.cycle([5678, 5679]), collections.Counter()
        calls = itertools.count(1)
        api.intercept = lambda *_: 0 if next(calls) % 11 == 0 else None
        flags = Node(node.tree, other_kubelet).flags()
        self.driver = node.spawn(
            [*FASTDP, *flags, "--dra", *api.flags, "--state-dir", node.tree.root / "dra"]
        )
        self.start()

    def start(self):
        """With a state directory that is full, in a mount namespace of its own."""
        state = self.node.tree.root / "state"
        state.mkdir(exist_ok=True)
        fill = f'mount -t tmpfs -o size=4k full {state} && echo >{state}/filler && exec "$@"'
        under = [*self.uevents.inside, "unshare", "-m", "sh", "-c", fill, "sh"]
        flags = "--shared-dev-num", SHARES, "--query-port", next(self.ports), "--query-addr", "*"
        self.node.command = on_a_disk_that_can_hang(state)
        self.daemon = self.node.start(*flags, under=under)
        fcntl.fcntl(self.daemon.popen.stderr, fcntl.F_SETPIPE_SZ, 4096)
        self.daemon.wait_for_log("is listening")

    def chance(self, event, probability):
        happens = self.random.random() < probability
        self.events[event] += happens
        return happens

    def toggle_vfs(self):
        tree, gone = self.node.tree, self.vfs
        for vf in gone:
            tree.unplug(vf)
        self.vfs = [
            tree.plug(f"0000:71:{n // 8:02x}.{n % 8}", card=100 + n, render=1000 + n, pf=self.pf)
            for n in range(0 if gone else VFS)
        ]

    @contextlib.contextmanager
    def short_of_descriptors(self):
        limits = resource.prlimit(self.daemon.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(self.daemon.pid, resource.RLIMIT_NOFILE, (8, limits[1]))
        yield
        resource.prlimit(self.daemon.pid, resource.RLIMIT_NOFILE, limits)

    def plug_events(self, count):
        for _ in range(count):
            index = self.random.randrange(len(self.gpus))
            gpu = self.gpus[index]
            if self.random.random() < 0.02:
                self.node.tree.unplug(gpu)
                self.gpus[index] = self.node.tree.plug(
                    gpu.address, card=self.random.choice([2, 12]) + index
                )
            elif (node := gpu.nodes[0]).exists():
                node.unlink()
            else:
                node.touch()

    def abandon_streams(self):
        channel = rpc.connect(next(self.node.kubelet.device_plugin_path.glob("fastdp-*.sock")))
        watch = rpc.method(channel, pb.DESCRIPTOR.services_by_name["DevicePlugin"], "ListAndWatch")
        return channel, [watch(pb.Empty()) for _ in range(20)]

    def present(self):
        gpus = self.steady, self.wedged, *self.gpus, *self.vfs
        return [gpu for gpu in gpus if gpu.nodes[0].exists()]

    def check(self, wedged):
        well = [gpu for gpu in self.present() if not (wedged and gpu is self.wedged)]
        truth = {f"{gpu.name}-{share}" for gpu in well for share in range(SHARES)}
        self.node.kubelet.wait_for(I915, lambda devices: set(devices.healthy) == truth)

    def check_slices(self):
        def untainted():
            specs = [each["spec"] for each in self.api.slices()]
            if all(
                spec["pool"] == specs[0]["pool"] | {"resourceSliceCount": len(specs)}
                for spec in specs
            ):
                devices = (
                    d for spec in specs for d in spec.get("devices", ()) if "taints" not in d
                )
                return {
                    d["attributes"]["resource.kubernetes.io/pciBusID"]["string"] for d in devices
                }
            return None

        truth = {gpu.address for gpu in self.present()}
        until(lambda: untainted() == truth)

    def round(self, may_replace):
        hang = self.node.tree.root / "state.hang"
        if self.chance("hung disks", 0.2):
            hang.touch()
        if self.chance("stalled logs", 0.2):
            self.daemon.reading.clear()
        with contextlib.ExitStack() as trouble:
            if self.chance("freezes", 0.1):
                self.daemon.freeze()
                trouble.callback(self.daemon.thaw)
            if self.chance("descriptor shortages", 0.1):
                trouble.enter_context(self.short_of_descriptors())
            self.plug_events(50)
            if self.chance("VF bursts", 0.1):
                self.toggle_vfs()
            self.node.kubelet.restart()
            self.other_kubelet.restart()
            self.api.wipe()
            self.plug_events(50)
        if may_replace and self.chance("kills", 0.2):
            self.daemon.stop(signal.SIGKILL)
            self.start()
        elif may_replace and self.chance("updates", 0.25):
            old = self.daemon
            self.start()
            assert old.stop() == 0
        self.check(wedged=False)
        self.check_slices()

        channel, _streams = self.abandon_streams()
        self.uevents.about_card("change", self.wedged, "WEDGED=rebind")
        self.check(wedged=True)
        with pytest.raises(Refused):
            self.node.kubelet.allocate(I915, [f"{self.wedged.name}-0"])
        channel.close()
        self.wedged.nodes[0].unlink(), self.wedged.nodes[0].touch()
        hang.unlink(missing_ok=True)
        self.daemon.reading.set()

    def footprint(self):
        process = psutil.Process(self.daemon.pid)
        return process.memory_info().rss >> 20, process.num_threads(), process.num_fds()


@pytest.fixture
def other_kubelet():
    with Kubelet() as kubelet:
        yield kubelet


@pytest.mark.timeout(60 + 2 * ROUNDS)
def test_soak(other_kubelet, node, uevents, api, capsys):
    soak = Soak(node, uevents, api, other_kubelet)
    scraper = node.spawn([*uevents.inside, sys.executable, "-c", SCRAPER], stdout=subprocess.PIPE)
    with constantly(lambda: node.kubelet.allocate(I915, ["card0-0"])) as allocations:
        # Kills and updates come early, since growth shows only in a process that lives on.
        for number in range(ROUNDS):
            soak.round(may_replace=number < ROUNDS // 4)
            if number == ROUNDS * 2 // 5:
                early = soak.footprint()
    late = soak.footprint()
    scraper.stop()
    scrapes = len(scraper.popen.stdout.read())
    with capsys.disabled():
        print(f"{ROUNDS} rounds, {len(allocations)} allocations, {scrapes} scrapes")
        print(", ".join(f"{count} {event}" for event, count in soak.events.items()))
        print(f"MiB, threads and descriptors: {early} two fifths in, {late} at the end")
    assert allocations
    assert all(soak.events.values())
    assert scrapes
    assert "a restart would forget a wedged GPU" in soak.daemon.log
    assert all(b <= a + slack for a, b, slack in zip(early, late, (4, 8, 6), strict=True))
