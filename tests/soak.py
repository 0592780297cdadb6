"""`make soak`: everything at once. A round is 100 plug events and a kubelet restart."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.testing import Refused

from harness import I915

ROUNDS = int(os.environ.get("SOAK_ROUNDS", 1000))
SHARES = 10
# It runs in the daemon's private network namespace, and prints a byte for each scrape.
SCRAPER = """
import contextlib, http.client, socket, fcntl, struct, time
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # ip link set lo up
for _ in range(60_000):
    time.sleep(0.02)
    with contextlib.suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection("127.0.0.1", 5678)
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
    def __init__(self, node, uevents):
        self.node, self.uevents, self.random = node, uevents, random.Random(7)
        self.steady, self.wedged, *self.gpus = (node.tree.plug() for _ in range(8))
        self.start()

    def start(self):
        """With a state directory that is full, in a mount namespace of its own."""
        state = self.node.tree.root / "state"
        state.mkdir(exist_ok=True)
        fill = f'mount -t tmpfs -o size=4k full {state} && echo >{state}/filler && exec "$@"'
        under = [*self.uevents.inside, "unshare", "-m", "sh", "-c", fill, "sh"]
        self.daemon = self.node.start(
            "--shared-dev-num", SHARES, "--query-port", 5678, "--query-addr", "*", under=under
        )
        self.daemon.wait_for_log("is listening")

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
        channel = rpc.connect(self.node.sockets()[0])
        watch = rpc.method(channel, pb.DESCRIPTOR.services_by_name["DevicePlugin"], "ListAndWatch")
        return channel, [watch(pb.Empty()) for _ in range(20)]

    def check(self, wedged):
        well = [gpu for gpu in (self.steady, self.wedged, *self.gpus) if gpu.nodes[0].exists()]
        well = [gpu for gpu in well if not (wedged and gpu is self.wedged)]
        truth = {f"{gpu.name}-{share}" for gpu in well for share in range(SHARES)}
        self.node.kubelet.wait_for(I915, lambda devices: set(devices.healthy) == truth)

    def round(self, may_kill):
        chaos = self.random.random()
        if chaos < 0.1:
            self.daemon.freeze()
        self.plug_events(50)
        self.node.kubelet.restart()
        self.plug_events(50)
        self.daemon.thaw()
        if may_kill and chaos > 0.8:
            self.daemon.stop(signal.SIGKILL)
            self.start()
        self.check(wedged=False)

        channel, _streams = self.abandon_streams()
        self.uevents.about_card("change", self.wedged, "WEDGED=rebind")
        self.check(wedged=True)
        with pytest.raises(Refused):
            self.node.kubelet.allocate(I915, [f"{self.wedged.name}-0"])
        channel.close()
        self.wedged.nodes[0].unlink(), self.wedged.nodes[0].touch()

    def footprint(self):
        process = psutil.Process(self.daemon.pid)
        return process.memory_info().rss >> 20, process.num_threads(), process.num_fds()


@pytest.mark.timeout(60 + ROUNDS)
def test_soak(node, uevents, capsys):
    soak = Soak(node, uevents)
    scraper = node.spawn([*uevents.inside, sys.executable, "-c", SCRAPER], stdout=subprocess.PIPE)
    with constantly(lambda: node.kubelet.allocate(I915, ["card0-0"])) as allocations:
        # Only the first part has kills: growth can show only in a process that lives on.
        for number in range(ROUNDS):
            soak.round(may_kill=number < ROUNDS // 4)
            if number == ROUNDS * 2 // 5:
                early = soak.footprint()
    late = soak.footprint()
    scraper.stop()
    scrapes = len(scraper.popen.stdout.read())
    kills = len(node.processes) - 3
    with capsys.disabled():
        print(f"{ROUNDS} rounds, {len(allocations)} allocations, {scrapes} scrapes, {kills} kills")
        print(f"MiB, threads and descriptors: {early} two fifths in, {late} at the end")
    assert allocations
    assert scrapes
    assert "a restart would forget a wedged GPU" in soak.daemon.log
    assert all(b <= a + slack for a, b, slack in zip(early, late, (4, 8, 6), strict=True))
