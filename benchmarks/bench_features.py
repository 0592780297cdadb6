"""The opt-in features: what each costs, and what it does to the daemon's main job."""

import sys
import time

from fakes import Proc
from harness import I915, Queried, until
from measure import GPUS, dra_loser, empty_rpc, lose_and_return, plug

XE = "gpu.intel.com/xe"
SCRAPER = """
import http.client, sys
for _ in range(100_000):
    connection = http.client.HTTPConnection("127.0.0.1", sys.argv[1])
    connection.request("GET", "/metrics")
    connection.getresponse().read()
"""


def test_everything_on(node, bench, pod_resources, api):
    """Two daemons take turns: a default one, and one that is sampling and being scraped."""
    gpus, proc = [node.tree.plug() for _ in range(GPUS)], Proc(node)
    for pid in range(1000):
        proc.spawn(pid + 1, f"pod{pid // 25}")
        if pid % 25 == 0:
            fdinfo = f"drm-client-id: {pid}\ndrm-engine-render: 1 ns\ndrm-total-local0: 1 MiB\n"
            proc.open(pid + 1, 5, f"/dev/dri/{gpus[pid % GPUS].nodes[1].name}", fdinfo)
            pod_resources.hold(f"pod{pid // 25}", I915, f"card{pid % GPUS}-{pid // 200}")
    config = node.configure(f"resources: [{{name: {I915}, drm: {{driver: i915}}, shares: 5}}]")
    busy = Queried(
        node,
        *("--config", config, "--cdi", "--usage", "--telemetry", *api.flags),
        *("--node-labels", "a=b", "--delete-rejected-pods"),
    )
    until(lambda: len(busy.json("usage")) == 40)
    spare = node.tree.plug(driver="xe")
    node.start("--resource", XE, "--shared-dev-num", 40)
    node.kubelet.wait_for(XE)
    scraper = node.spawn([sys.executable, "-c", SCRAPER, busy.port])

    def while_idle():  # with the others stopped, so that the machine is idle too
        scraper.freeze(), busy.daemon.freeze()
        time.sleep(0.01)
        latency = lose_and_return(node, spare.nodes[0], XE)
        busy.daemon.thaw(), scraper.thaw()
        return latency

    medians = bench.compare(
        lambda: lose_and_return(node, gpus[3].nodes[0]), while_idle, rounds=150, pace=0.03
    )
    scraper.stop()
    bench.ratio("GPU lost -> list, scraped and sampling / idle", medians, at_most=3)


def test_path_device_unlinked(node, bench):
    gpus = plug(node)
    port = node.touch(*(f"/dev/serial/ttyUSB{index}" for index in range(GPUS)))
    serial = "{name: serial, groups: [{paths: [{path: /dev/serial/ttyUSB*}]}]}"
    node.start("--resource", I915, "--device", serial)
    node.kubelet.wait_for(I915), node.kubelet.wait_for("squat.ai/serial")
    medians = bench.compare(
        lambda: lose_and_return(node, port, "squat.ai/serial"),
        lambda: lose_and_return(node, gpus[3].nodes[0]),
    )
    bench.ratio("path device lost -> list / the same for a GPU", medians, at_most=1.2)


def test_dra_health(node, bench, api):
    card = plug(node)[3].nodes[0]
    node.start("--dra", "--share-mode", *api.flags)
    lose = dra_loser(node, "gpu.intel.com", card)
    other = node.tree.plug(driver="other")
    node.start("--resource", "example.com/i915", "--driver", "other")
    node.kubelet.wait_for("example.com/i915", lambda devices: f"{other.name}-0" in devices.healthy)
    medians = bench.compare(lose, empty_rpc(node), rounds=200)
    bench.ratio("GPU lost -> DRA health stream / RPC", medians, at_most=2)
