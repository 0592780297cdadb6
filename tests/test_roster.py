"""How long a vanished card stays listed, with the clock as an argument."""

import pytest

from fastdp.devscan import Tree
from fastdp.sources.roster import LINGER, Roster


@pytest.fixture
def listed_at(tree):
    roster, scanner = Roster(), Tree(f"{tree.root}/sys", f"{tree.root}/dev")

    def listed_at(now):
        roster.see_all(scanner.scan(), now)
        return {c.name: c.address not in roster.faults for c in roster.cards if not c.missing_nodes}

    listed_at.roster = roster
    return listed_at


@pytest.mark.parametrize("sysfs_stays", [False, True])
def test_a_vanished_card_goes_after_five_minutes(tree, listed_at, sysfs_stays):
    gpu = tree.plug()
    assert listed_at(0) == {"card0": True}
    gpu.nodes[0].unlink() if sysfs_stays else tree.unplug(gpu)
    assert listed_at(10) == {"card0": False}
    assert listed_at.roster.next_expiry == 10 + LINGER == 310
    assert listed_at(309) == {"card0": False}
    assert listed_at(310) == {}


def test_a_card_is_lost_as_soon_as_its_driver_link_goes(tree, listed_at):
    """The kernel removes the link first, and a slow unbind removes the nodes much later."""
    gpu = tree.plug()
    listed_at(0)
    (gpu.sysfs / "driver").unlink()
    assert listed_at(1) == {"card0": False}
    assert listed_at.roster.cards[0].driver == "i915"


def test_a_render_node_belongs_to_the_card_that_has_it_now(tree, listed_at):
    gone = tree.plug(card=5, render=128)
    listed_at(0)
    tree.unplug(gone)
    tree.plug("0000:09:00.0", card=0, render=128)
    assert listed_at(1) == {"card5": False, "card0": True}
    assert listed_at.roster.lose("renderD128", 2)
    assert "0000:09:00.0" in listed_at.roster.faults
