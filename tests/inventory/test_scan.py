"""How long a vanished card stays listed, with the clock as an argument."""

import pytest

from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.host.devscan import DELETED
from fastdp.inventory.scan import LINGER, Scan
from fastdp.kinds.drm.kind import Drm
from fastdp.kinds.drm.scanner import Scanner


class ListedAt:
    """Reports a real scanner's findings to a real Scan, at whatever time the test says."""

    def __init__(self, tree):
        config = to_config(Flags(["--prefix", str(tree.root)]))
        self.scan, self.now = Scan(Drm("drm", config)), 0
        self.scanner = Scanner(config, self)

    def report(self, units):
        self.scan = self.scan.finding(units, self.now)
        return self.scan.next_expiry - self.now

    def lose(self, key, reason):
        self.scan = self.scan.losing({key: reason})

    def __call__(self, now):
        self.now = now
        self.scanner.scan()
        return {
            u.name: u.key not in self.scan.lost for u in self.scan.units if not u.hardware.defect
        }


@pytest.fixture
def listed_at(tree):
    return ListedAt(tree)


@pytest.mark.parametrize("sysfs_stays", [False, True])
def test_a_vanished_card_goes_after_five_minutes(tree, listed_at, sysfs_stays):
    gpu = tree.plug()
    assert listed_at(0) == {"card0": True}
    gpu.nodes[0].unlink() if sysfs_stays else tree.unplug(gpu)
    assert listed_at(10) == {"card0": False}
    assert listed_at.scan.next_expiry == 10 + LINGER == 310
    assert listed_at(309) == {"card0": False}
    assert listed_at(310) == {}


def test_a_card_is_lost_as_soon_as_its_driver_link_goes(tree, listed_at):
    """The kernel removes the link first, and a slow unbind removes the nodes much later."""
    gpu = tree.plug()
    listed_at(0)
    (gpu.sysfs / "driver").unlink()
    assert listed_at(1) == {"card0": False}
    assert listed_at.scan.units[0].detail.driver == "i915"


def test_a_render_node_belongs_to_the_card_that_has_it_now(tree, listed_at):
    gone = tree.plug(card=5, render=128)
    listed_at(0)
    tree.unplug(gone)
    tree.plug("0000:09:00.0", card=0, render=128)
    assert listed_at(1) == {"card5": False, "card0": True}
    listed_at.scanner.handle(DELETED, "renderD128")
    assert "0000:09:00.0" in listed_at.scan.lost
