"""`expect`: a GPU that has been absent from the first boot is a fault."""

import pytest

from harness import I915, Queried, refusal, run, until
from nvidia_node import GPU


def config(node, expect, name=I915, kind="drm: "):
    text = f"resources:\n  - name: {name}\n    {kind}\n    expect: {expect}\n"
    return "--config", node.configure(text)


def condition(api):
    return api.node.get("status", {}).get("conditions", [{}])[0]


def test_too_few_gpus_are_a_fault_until_they_come_or_the_number_changes(node, api):
    first = node.tree.plug()
    queried = Queried(node, *config(node, 3), "--events", "--shared-dev-num=4", *api.flags)
    text = f"{I915} has 1 of the 3 GPUs that it expects"
    until(lambda: condition(api).get("message") == f"1 healthy, 2 unhealthy, 0 cordoned. {text}")
    assert condition(api)["status"] == "True"
    assert until(lambda: api.events(reason="TooFewGpus"))[0]["message"] == text
    assert text in run("status", *node.flags()).stdout
    assert (queried.metric("gpus_found"), queried.metric("gpus_expected")) == ([1], [3])

    node.tree.plug()
    config(node, 2)
    until(lambda: condition(api)["status"] == "False")
    until(lambda: not queried.metric("notices", reason="TooFewGpus"))

    node.tree.unplug(first)  # It is counted once, although it is now both missing and too few.
    until(lambda: condition(api)["message"].startswith("1 healthy, 1 unhealthy"))
    assert run("clear", first.address, *node.flags()).returncode == 0
    until(lambda: "has 1 of the 2 GPUs" in condition(api)["message"])


def test_a_node_with_none_at_all(node, api):
    node.start(*config(node, 1), "--events", *api.flags)
    until(lambda: "has 0 of the 1" in condition(api).get("message", ""))


def test_partitions_and_vfs_count_as_their_gpu(node):
    node.tree.partition(node.tree.plug(driver="amdgpu", vendor=0x1002), "CPX")
    pf = node.tree.plug("0000:20:00.0", vfs=2)
    node.tree.plug("0000:20:00.1", pf=pf), node.tree.plug("0000:20:00.2", pf=pf)
    text = f"""
        resources:
          - {{name: amd.com/gpu, drm: {{driver: amdgpu}}, expect: 2}}
          - {{name: {I915}, drm: {{driver: i915}}, expect: 2}}
    """
    queried = Queried(node, "--config", node.configure(text), "--resource-naming-strategy=mixed")
    until(lambda: len(queried.metric("device_healthy")) == 10)
    assert queried.metric("gpus_found") == [1, 1]


def test_slices_under_other_names_count_as_their_gpu(node, nvidia):
    nvidia.plug(), nvidia.divide(nvidia.plug(), "3g.40gb", "1g.10gb")
    queried = Queried(node, *config(node, 2, GPU, "nvidia: "), "--mig-strategy=mixed")
    until(lambda: queried.metric("gpus_found", resource=GPU) == [2])
    assert not queried.metric("notices", reason="TooFewGpus")


@pytest.mark.parametrize(
    ("expect", "kind", "text"),
    [
        ("eight", "drm: ", "expected a whole number"),
        (-1, "drm: ", "expected a whole number"),
        (10**6, "drm: ", "the most is 256"),
        (1, "groups: {paths: {path: /dev/kvm}}", "'expect' does not go with 'groups'"),
    ],
)
def test_a_bad_number_names_its_line(node, expect, kind, text):
    line = refusal(*node.flags(), *config(node, expect, kind=kind))
    assert "config.yaml:4" in line
    assert text in line
