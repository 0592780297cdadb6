"""`fastdp clear`, on a DRM card."""

from harness import I915, healthy, refusal, run, until


def test_it_ends_a_wedge_for_good(node, uevents):
    gpu = node.tree.plug()
    node.start(under=uevents.inside)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    uevents.about_card("change", gpu, "WEDGED=rebind")
    node.kubelet.wait_for(I915, healthy())
    until(lambda: list(node.tree.root.glob("state/wedged/*.json")))
    cleared = run("clear", "03:00.0", *node.flags())
    assert cleared.stdout.startswith("cleared card0 (0000:03:00.0): the driver declared it wedged")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    until(lambda: not list(node.tree.root.glob("state/wedged/*.json")))


def test_it_fails_when_it_clears_nothing(node):
    node.tree.plug()
    assert "no running daemon answers" in refusal("clear", "card0", *node.flags())
    assert run("cordon", "card0", *node.flags()).returncode == 0
    node.start()
    node.kubelet.wait_for(I915)
    assert "has no device 'card9'" in refusal("clear", "card9", *node.flags())
    line = refusal("clear", "card0", *node.flags())
    assert line.endswith("has no lasting fault to clear, but is unhealthy: cordoned")
