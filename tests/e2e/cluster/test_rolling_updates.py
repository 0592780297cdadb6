"""Updates of fastdp on a real kubelet, while pods that ask for a GPU keep arriving."""

import signal
import subprocess

import pytest

from harness import FASTDP, released
from updates import (
    SHARES,
    KubeletLog,
    assert_no_gap,
    update_the_device_plugin,
    update_the_dra_driver,
)


def test_twenty_rolling_updates_of_the_daemonset_reject_no_pod(cluster):
    cluster.tree.plug()
    manifest = cluster.manifest()
    manifest["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["periodSeconds"] = 1
    cluster.deploy(manifest, SHARES)
    with assert_no_gap(cluster):
        for _ in range(20):
            cluster.rollout("restart")


def test_twenty_updates_through_the_plugin_watcher_reject_no_pod(cluster):
    update_the_device_plugin(cluster, "watcher", 20)
    assert len(set(cluster.watched_sockets())) == 21
    subprocess.run(["restart-kubelet"], check=True)
    cluster.tree.plug()
    cluster.wait_for(600)
    cluster.until(lambda: len(set(cluster.watched_sockets())) == 1)


def test_rolling_updates_of_the_dra_driver_delay_no_pod(cluster):
    update_the_dra_driver(cluster, 2)


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
def test_an_update_from_the_last_release_and_a_rollback_reject_no_pod(cluster, mode):
    cluster.tree.plug()
    daemon = cluster.start("--registration", mode, SHARES, program=released())
    with assert_no_gap(cluster):
        for program in (FASTDP, released()) * 2:
            old, daemon = daemon, cluster.start("--registration", mode, SHARES, program=program)
            assert old.stop() == 0


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
def test_an_update_from_a_killed_instance_ends_well(cluster, mode):
    """Run it with -s to see the gap."""
    cluster.tree.plug()
    old, new = (cluster.start("--registration", mode) for _ in range(2))
    log = KubeletLog()
    old.stop(signal.SIGKILL)
    new.wait_for_log("is listening", 2)
    cluster.tree.plug()
    cluster.wait_for(2)
    cluster.run_pod("after")
    print(f"{mode}: gaps of {log.gaps()} ms")
