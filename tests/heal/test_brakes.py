"""The brakes, on one real daemon and on a thousand simulated nodes."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

from fastdp.cluster.api import Api
from fastdp.heal.fleet import Fleet
from fastdp.model import Error
from fastdp.settings import HealConfig

from harness import Queried, until
from healing import LEASE, QUICK
from tenants import EvictingServer


def test_the_nodes_limit_outlasts_a_restart(ward):
    gpus = ward.plug(5)
    daemon = ward.heal("evict", "--heal-node-limit=1")
    uids = [ward.run(f"p{n}", f"card{n}-0") for n in range(2)]
    gpus[0].nodes[0].unlink()
    ward.waits(gpus[0], "is ending")
    daemon.stop()
    daemon = ward.heal("evict", "--heal-node-limit=1")
    gpus[1].nodes[0].unlink()
    ward.waits(gpus[1], "the node is at its --heal-node-limit of 1 in 600s")
    until(lambda: ward.node_events("HealingLimited"))
    assert ward.api.evicted == uids[:1]
    daemon.stop()
    ward.heal("evict", "--heal-node-limit=1", "--heal-window=1s")
    until(lambda: ward.api.evicted == uids)


def test_a_node_stops_when_most_of_its_gpus_fail_together(ward):
    gpus = ward.plug(4)
    queried = Queried(ward, "--heal=evict", *QUICK, *ward.api.flags)
    uids = [ward.run(f"p{n}", f"card{n}-0") for n in range(3)]
    queried.daemon.freeze()
    for gpu in gpus[:3]:
        gpu.nodes[0].unlink()
    queried.daemon.thaw()
    for gpu in gpus[:3]:
        ward.waits(gpu, "3 of its GPUs have failed together")
    until(lambda: queried.metric("heal_brake_pulled", brake="node") == [1])
    until(lambda: ward.node_events("HealingStopped"))
    assert not ward.api.evicted
    gpus[2].nodes[0].touch()
    until(lambda: sorted(ward.api.evicted) == uids[:2])
    until(lambda: queried.metric("heal_brake_pulled", brake="node") == [0])


def test_the_fleets_brake_holds_until_it_is_released(ward):
    bad, idle, _, _ = ward.plug(4)
    annotations = {"heal.fastdp/brake": "a new driver", "heal.fastdp/turns": "[]"}
    ward.api.objects[LEASE] = {"metadata": {"annotations": annotations, "resourceVersion": "1"}}
    ward.wedge(idle)
    queried = Queried(ward, "--heal=evict,repair", *QUICK, *ward.api.flags)
    uid = ward.run("a", "card0-0")
    bad.nodes[0].unlink()
    ward.waits(bad, "remove the damaged annotation heal.fastdp/turns")
    del annotations["heal.fastdp/turns"]
    for gpu in bad, idle:
        ward.waits(gpu, "the fleet's brake is pulled: a new driver")
    assert queried.metric("heal_brake_pulled", brake="fleet") == [1]
    assert (ward.api.evicted, ward.driver.calls) == ([], [])
    del annotations["heal.fastdp/brake"]
    until(lambda: ward.api.evicted == [uid] and ward.driver.calls)
    until(lambda: queried.metric("heal_brake_pulled", brake="fleet") == [0])


def test_a_thousand_nodes_that_fail_at_once(tmp_path):
    """Each node runs the daemon's own code against one server, until that has answered it."""
    rules = HealConfig(frozenset(["evict"]), False, 4, 10, 600, 60, "kube-system/fastdp-heal")

    def ask(number):
        while True:
            with contextlib.suppress(Error):
                return Fleet(api, f"node{number}", rules).ask("0000:03:00.0")

    with contextlib.closing(EvictingServer(tmp_path)) as server, ThreadPoolExecutor(64) as pool:
        api = Api(str(server.kubeconfig))
        refusals = list(pool.map(ask, range(1000)))
        assert refusals.count("") == 10
        assert "11 GPUs were waiting" in ask(refusals.index(""))
        lease = server.objects[LEASE]["metadata"]
        assert len(json.loads(lease["annotations"]["heal.fastdp/turns"])["turns"]) == 10
        assert lease["resourceVersion"] == "21"  # Nobody writes once the brake is pulled.


def test_the_vfs_of_one_card_are_no_outbreak(ward):
    (pf,) = ward.plug(1, vfs=4)
    vfs = [ward.tree.plug(f"0000:03:00.{n}", pf=pf) for n in range(1, 5)]
    daemon = ward.heal("evict")
    uid = ward.run("a", f"{vfs[0].name}-0")
    daemon.freeze()
    for vf in vfs:
        ward.tree.unplug(vf)
    daemon.thaw()
    until(lambda: ward.api.evicted == [uid])
