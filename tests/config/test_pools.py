"""One config for several node pools, and for both APIs."""

import signal

import pytest

from harness import I915, fetch, free_port, healthy, refusal, run, until

KVM = "example.com/kvm"
POOLS = f"""
    resources:
      - {{name: {I915}, drm: , shares: 2, nodeSelector: {{pool: shared}}}}
      - {{name: {I915}, drm: }}
      - {{name: {KVM}, groups: {{paths: {{path: /dev/kvm}}}}, nodeSelector: {{vms: true}}}}
"""


def test_the_first_entry_that_matches_is_served_and_labels_are_followed(node, api, pod_resources):
    node.tree.plug(), node.touch("/dev/kvm")
    api.edit_node(labels={"pool": "shared"})
    daemon = node.start(*api.flags, "--config", node.configure(POOLS))
    node.kubelet.wait_for(I915, healthy("card0-0", "card0-1"))
    assert len(node.kubelet.lists(I915)) == 1
    assert node.kubelet.lists(KVM) == []
    api.edit_node(labels={"vms": "true"})
    node.kubelet.wait_for(I915, healthy("card0-0"))
    assert node.kubelet.wait_for(KVM).healthy
    daemon.wait_for_log("applied the node's new labels")
    assert node.listing("--config", node.configure(POOLS))["/dev/kvm"]["resource"] == KVM


@pytest.mark.parametrize("while_down", [False, True])
def test_a_label_cannot_take_a_share_from_a_pod(node, api, pod_resources, while_down):
    node.tree.plug()
    api.edit_node(labels={"pool": "shared"})
    pod_resources.hold("job", I915, "card0-1")
    daemon = node.start(*(flags := [*api.flags, "--config", node.configure(POOLS)]))
    until(lambda: "team/job" in run("status", *node.flags()).stdout)
    if while_down:
        daemon.stop()
    api.edit_node(labels={})
    daemon = node.start(*flags) if while_down else daemon
    daemon.wait_for_log("it waits for team/job")
    node.kubelet.wait_for(I915, healthy("card0-1"))
    pod_resources.pods.clear()
    node.kubelet.wait_for(I915, healthy("card0-0"))


@pytest.mark.parametrize("down", [False, True])
def test_the_first_selector_withdraws_nothing(node, api, down):
    node.tree.plug()
    api.edit_node(labels={"pool": "shared"})
    path = node.configure(f"resources: {{name: {I915}, drm: }}")
    daemon = node.start(*api.flags, "--config", path)
    node.kubelet.wait_for(I915)
    api.down = down
    node.configure(POOLS)
    daemon.wait_for_log("has not told this node's labels yet" if down else "applied")
    api.down = False
    node.kubelet.wait_for(I915, healthy("card0-0", "card0-1"))
    assert "no longer offering" not in daemon.log


def test_a_first_start_waits_for_the_labels_and_a_later_one_does_not(node, api):
    node.tree.plug()
    api.edit_node(labels={"pool": "shared"})
    api.down, port, tries = True, free_port(), []
    api.intercept = lambda *call: tries.append(call)
    flags = *api.flags, "--config", node.configure(POOLS), "--query-port", port
    daemon = node.start(*flags)
    until(lambda: "waits for the node's labels" in fetch(port, "/readyz")[1])
    until(lambda: len(tries) > 3)  # The config has been looked at again by now.
    assert node.kubelet.lists(I915) == []
    assert "fastdp_config_refused 0" in fetch(port, "/metrics")[1]
    api.down = False
    until((node.tree.root / "state/node-v1/labels.json").exists)
    node.kubelet.wait_for(I915, healthy("card0-0", "card0-1"))
    daemon.stop(signal.SIGKILL)
    api.down = True
    node.start(*flags).wait_for_log("is listening")
    node.kubelet.wait_for(I915, healthy("card0-0", "card0-1"))


def test_a_node_in_no_pool_serves_nothing_and_is_ready(node, api):
    config = node.configure("resources: {name: a.io/b, drm: , nodeSelector: {pool: x}}")
    node.start(*api.flags, "--config", config, "--query-port", port := free_port())
    until(lambda: fetch(port, "/readyz")[0] == 200)
    assert node.sockets() == []


def test_a_selector_with_no_way_to_read_the_labels(node):
    line = refusal(*node.flags(), "--config", path := node.configure(POOLS))
    assert line.startswith(f"fastdp: {path}:3: nodeSelector: --hostname-override or NODE_NAME")
    listed = run("list", *node.flags(), "--config", path)
    assert "no daemon has seen this node's labels" in listed.stderr


def both(gpu_api):
    return f"""
        resources:
          - {{name: {I915}, drm: , api: {gpu_api}}}
        domain: example.com
        devices:
          - {{name: kvm, groups: {{paths: {{path: /dev/kvm}}}}, api: device-plugin}}
    """


def published(api):
    return list(api.devices())


def test_each_resource_chooses_its_api_and_can_change_it_when_free(node, api, pod_resources):
    node.tree.plug(), node.touch("/dev/kvm")
    quickly = "--allocation-check-period", "100ms"
    daemon = node.start(*api.flags, *quickly, "--dra", "--config", node.configure(both("dra")))
    assert node.kubelet.allocate(KVM, node.kubelet.wait_for(KVM).healthy).nodes
    (gpu,) = until(lambda: published(api))
    assert node.kubelet.lists(I915) == []
    driver, claim = node.kubelet.wait_for_driver("gpu.intel.com"), api.allocate("job", gpu)
    driver.prepare(claim)

    node.configure(both("device-plugin"))
    daemon.wait_for_log("the claim team/job")
    driver.unprepare(claim)
    assert node.kubelet.allocate(
        I915, node.kubelet.wait_for(I915, healthy("card0-0")).healthy
    ).nodes
    until(lambda: not published(api))

    node.configure(both("dra"))
    until(lambda: published(api) == [gpu])
    until(lambda: not any("i915" in path.name for path in node.sockets()))
    assert len(node.kubelet.lists(KVM)) == 1
