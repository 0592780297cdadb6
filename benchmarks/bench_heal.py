"""What healing does to the daemon's main job. cluster_heal.py times the healing itself."""

from harness import I915
from measure import GPUS, lose_and_return

XE = "gpu.intel.com/xe"


def test_a_loss_is_no_slower(node, bench, pod_resources, api):
    gpus, others = ([node.tree.plug(driver=d) for _ in range(GPUS)] for d in ("i915", "xe"))
    node.start("--resource", I915, "--heal", "evict,repair", *api.flags)
    node.start("--resource", XE)
    node.kubelet.wait_for(I915), node.kubelet.wait_for(XE)
    medians = bench.compare(
        lambda: lose_and_return(node, gpus[3].nodes[0]),
        lambda: lose_and_return(node, others[3].nodes[0], XE),
    )
    bench.ratio("GPU lost -> list, --heal evict,repair / off", medians, at_most=1.1)
