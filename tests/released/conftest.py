"""What the releases made public. Additions pass these tests, and removals and changes fail.

They use only public names, so that no restructuring has a reason to edit them.
"""

import pytest


@pytest.fixture
def assert_has():
    """Asserts equality, except that a dict at any depth may have more keys."""

    def trim(found, wanted):
        if isinstance(found, dict) and isinstance(wanted, dict):
            return {key: trim(found[key], wanted[key]) for key in wanted if key in found}
        if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
            return list(map(trim, found, wanted))
        return found

    def check(found, wanted):
        assert trim(found, wanted) == wanted

    return check


@pytest.fixture
def mixed(node):
    """The flags for a node with a GPU, a path device and an unhealthy dummy."""
    node.touch("/usr/share/misc/pci.ids").write_text("8086  Intel\n\t56a0  DG2 [Arc A770]\n")
    (node.tree.plug(numa_node=1).sysfs / "mem_info_vram_total").write_text(f"{16 << 30}")
    node.touch("/dev/fuse")
    node.touch("/dummy.json").write_text('[{"name": "Dev_1", "health": "Unhealthy"}]')
    config = """
        resources:
        - {name: gpu.intel.com/i915, drm: {}}
        - {name: example.com/fuse, groups: [{count: 2, paths: [{path: /dev/fuse}]}]}
        - {name: example.com/a-long_dummy.name, dummy: dummy.json}
        """
    return ["--config", node.configure(config)]
