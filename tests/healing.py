"""A node with pods, an API server that evicts them, and a driver that can be bound again."""

import contextlib
import json
import sys

from fastdp.host import Host, boot_id
from fastdp.host.devscan import Tree
from fastdp.observe.control import call_daemons
from fastdp.testing.driver import FakeDriver

from fakes import ApiServer
from harness import I915, Node, run, until
from pods import PodKubelet
from tenants import PODS, EvictingServer

LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/fastdp-heal"
OWNED = {"ownerReferences": [{"kind": "ReplicaSet", "controller": True}]}
QUICK = "--allocation-check-period=100ms", "--health-period=50ms", "--health-hold-down=100ms"


class Ward(Node):
    def __init__(self, tree, kubelet, api):
        super().__init__(tree, kubelet)
        self.api, self.exits = api, contextlib.ExitStack()
        (tree.root / "proc").mkdir()

    def plug(self, count, **options):
        gpus = [self.tree.plug(**options) for _ in range(count)]
        self.driver = self.exits.enter_context(FakeDriver(self.tree, *gpus))
        return gpus

    def heal(self, means, *flags, **options):
        daemon = self.start("--heal", means, *QUICK, *self.api.flags, *flags, **options)
        daemon.wait_for_log("is listening")
        return daemon

    def run(self, pod, *ids, resource=I915, containers=("main",), **metadata):
        until(lambda: set(ids) <= set(self.kubelet.free(resource)))
        uid = self.kubelet.run(pod, resource, *ids, containers=containers).uid
        self.api.add_pod(pod, uid, **(metadata or OWNED))
        return uid

    def end(self, pod):
        self.kubelet.end(pod)
        del self.api.objects[f"{PODS}/{pod}"]

    def cli(self, *words):
        return run(*words, *self.flags())

    def wedge(self, gpu, methods="rebind"):
        """As an earlier instance has stored it. Uevents need a network with no API server."""
        folder = self.tree.root / "state/wedged"
        card = Tree(f"{self.tree.root}/sys", f"{self.tree.root}/dev").probe(gpu.name)
        reason = f"the driver declared it wedged (recovery: {methods})"
        fault = {"check": "wedge", "reason": reason, "since": 1.0, "until": None}
        record = {"boot_id": boot_id(Host()), "node": card.nodes[0].birth, "faults": [fault]}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{gpu.address}.json").write_text(json.dumps({"version": 1, **record}))

    def case(self, gpu):
        """What `fastdp status --json` has on it, without the cost of starting that."""
        reports = filter(None, call_daemons(str(self.tree.root / "state"), "healing"))
        cases = (each for report in reports for each in report["devices"])
        blank = {"state": "in service", "note": "", "history": []}
        return next((each for each in cases if each["address"] == gpu.address), blank)

    def waits(self, gpu, text):
        until(lambda: text in self.case(gpu)["note"], period=0.05)

    def reaches(self, gpu, reason, count=1):
        until(lambda: self.story(gpu).count(reason) >= count, period=0.05)

    def story(self, gpu):
        return [each["reason"] for each in self.case(gpu)["history"] if each["reason"]]

    def node_events(self, reason):
        return [each["message"] for each in ApiServer.events(self.api, reason=reason)]

    def condition(self):
        return self.api.node.get("status", {}).get("conditions", [{}])[0]

    def open(self, node, how="open"):
        """A real process that has the node open, only mapped, or open in a thread alone."""
        process = self.spawn([sys.executable, "-c", _HOLD, node, how])
        process.wait_for_log("holding")
        (self.tree.root / f"proc/{process.pid}").symlink_to(f"/proc/{process.pid}")
        return process


_HOLD = """
import ctypes, os, signal, sys, threading
descriptor = os.open(sys.argv[1], os.O_RDONLY)
if sys.argv[2] == "map":  # Python's own mmap would keep a descriptor.
    ctypes.CDLL(None).mmap(None, 4096, 1, 1, descriptor, ctypes.c_long(0))
    os.close(descriptor)
if sys.argv[2] == "thread":  # The main thread exits, and so /proc/PID/fd is empty.
    threading.Thread(target=signal.pause).start()
    print("holding", file=sys.stderr, flush=True)
    ctypes.CDLL(None).pthread_exit(0)
print("holding", file=sys.stderr, flush=True)
signal.pause()
"""


@contextlib.contextmanager
def open_ward(tree):
    with PodKubelet() as kubelet, contextlib.closing(EvictingServer(tree.root)) as api:
        ward = Ward(tree, kubelet, api)
        with ward.exits:
            try:
                yield ward
            finally:
                ward.close()
