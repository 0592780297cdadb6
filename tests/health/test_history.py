"""The metrics that outlast a fault."""

import time

from harness import Queried, until

LAST_FAULT = "device_last_fault_timestamp_seconds"


def test_a_fault_that_has_passed_leaves_its_time(node):
    node.tree.plug(), node.tree.plug()
    queried = Queried(node)
    assert queried.metric(LAST_FAULT) == []
    cordon = node.touch("/state/cordon-v1/0000:04:00.0")
    until(lambda: queried.metric("device_healthy") == [1, 0])
    cordon.unlink()
    until(lambda: queried.metric("health_transitions_total", to="healthy") == [0, 1])
    (began,) = queried.metric(LAST_FAULT, device="card1", check="cordon")
    assert time.time() - 60 < began <= time.time()


def test_a_gpu_is_missing_after_it_has_left_the_list(node):
    gpu = node.tree.plug()
    node.tree.plug()
    queried = Queried(node)
    node.tree.unplug(gpu)
    node.tree.plug("0000:09:00.0", card=0)  # Taking its number ends its five minutes in the list.
    queried.daemon.wait_for_log("0000:09:00.0")
    until(lambda: not queried.metric("device_healthy", address=gpu.address))
    assert queried.metric("device_missing", address=gpu.address, device="card0") == [1]
    assert queried.metric(LAST_FAULT) == []

    node.tree.plug(gpu.address, card=5, driver="xe")
    until(lambda: queried.metric("device_missing") == [])


def test_a_vf_is_missing_only_with_its_pf(node):
    pf = node.tree.plug(vfs=2)
    first, second = node.tree.plug(pf=pf), node.tree.plug(pf=pf)
    queried = Queried(node)
    node.tree.unplug(first)
    until(lambda: queried.metric(LAST_FAULT, check="presence"))
    assert queried.metric("device_missing") == []
    node.tree.unplug(second), node.tree.unplug(pf)
    until(lambda: queried.metric("device_missing", address=second.address))
