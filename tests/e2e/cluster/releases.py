"""Run on Kubernetes 1.32 to 1.34, with no optional feature gate but, on 1.33, that for counters."""

import os
import subprocess

import pytest

from claims import create, nodes, plug, running, slices, unschedulable
from updates import update_the_device_plugin, update_the_dra_driver


def published(cluster):
    return [device["name"] for each in slices(cluster) for device in each["spec"]["devices"]]


def test_the_device_plugin(cluster):
    gpus = [plug(cluster)]
    cluster.install(query={"enabled": True})
    cluster.wait_for(1)
    cluster.run_pod("first")
    subprocess.run(["restart-kubelet"], check=True)
    gpus.append(plug(cluster))
    cluster.wait_for(2)
    cluster.rollout("restart")
    gpus.append(plug(cluster))  # the node's status lags, so only a new count shows that all is well
    cluster.wait_for(3)
    cluster.run_pod("second")
    assert running(cluster, "first") == nodes(gpus[0])
    assert running(cluster, "second") == nodes(gpus[1])
    cluster.until(lambda: "default/second" in cluster.in_plugin("fastdp", "status"))


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
def test_updates_reject_no_pod(cluster, mode):
    update_the_device_plugin(cluster, mode, 3)


def test_a_dra_update_delays_no_pod(cluster):
    update_the_dra_driver(cluster, 1)


def test_dra_offers_whole_gpus_and_withdraws_a_cordoned_one(cluster):
    gpus = [plug(cluster), plug(cluster)]
    cluster.install(dra={"enabled": True, "shareMode": True})
    cluster.in_plugin("fastdp", "cordon", gpus[0].address)
    cluster.until(lambda: published(cluster) == ["0000-04-00-0-0x56a0"])
    create(cluster, "whole", "first")
    assert running(cluster, "first") == nodes(gpus[1])

    create(cluster, "whole", "second")
    cluster.until(lambda: unschedulable(cluster, "second"))
    cluster.in_plugin("fastdp", "uncordon", gpus[0].address)
    assert running(cluster, "second") == nodes(gpus[0])
    log = cluster.plugin_log()
    assert log.count("drops taints") == log.count("drops allowMultipleAllocations") == 1, log
    assert log.count("published") <= 3, log


def test_eviction_says_that_it_lacks_its_gate(cluster):
    plug(cluster)
    cluster.install(dra={"enabled": True, "evict": True})
    cluster.until(lambda: cluster.events("EvictionUnavailable"))
    assert "--dra-evict can evict no pod" in cluster.in_plugin("fastdp", "status")


def test_mig_on_demand_needs_its_gate(cluster, install_driver):
    driver = install_driver("/run/nvidia/driver")
    gpu = driver.plug()
    driver.show_capabilities()
    cluster.install(nvidia={"enabled": True, "migStrategy": "dynamic"}, dra={"enabled": True})
    if "DRAPartitionableDevices" in os.environ["LAB_GATES"]:
        create(cluster, "mig")
        running(cluster, "mig")
        assert driver.instances(gpu).keys() == {("1g.20gb", 6)}
    else:
        assert cluster.until(lambda: published(cluster)) == [gpu.uuid.lower()]
        assert "no DRAPartitionableDevices" in cluster.in_plugin("fastdp", "status")
