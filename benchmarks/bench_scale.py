"""10,000 IDs, in this process."""

import itertools
import math

import pytest

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.config import POLICIES, Host, Resource, Selector
from fastdp.deviceplugin import policies
from fastdp.deviceplugin.catalog import Catalog
from fastdp.devscan import Tree
from fastdp.inventory import Inventory
from fastdp.sources.gpus import Gpus
from fastdp.sources.roster import Roster

from harness import I915
from measure import plug, timed


def test_an_update(node, bench):
    plug(node, 80)
    host, roster, inventory = Host(str(node.tree.root)), Roster(), Inventory()
    cards, gpus = Tree(host.sys, host.dev).scan(), Gpus(host, "single")
    gpus.offer({Resource(I915, Selector(), shares=125): inventory})
    roster.see_all(cards, 0)
    gpus.update(roster.cards, roster.faults)
    catalog = Catalog(inventory.snapshot.devices)

    def lose():
        roster.lose("card3", 0)
        gpus.update(roster.cards, roster.faults)
        return catalog.listing(inventory.snapshot.faults)

    def update():
        roster.see(cards[3], 0)
        gpus.update(roster.cards, roster.faults)
        return timed(lose)()

    listing = lose()
    assert (
        sum(each.health == "Healthy" for each in pb.DeviceList.FromString(listing).devices) == 9875
    )
    medians = bench.compare(update, timed(pb.DeviceList.FromString, listing), pace=0)
    bench.ratio("10,000 IDs: our part of an update / decoding it", medians, at_most=0.1)


@pytest.mark.parametrize("policy", POLICIES)
def test_preference_growth(bench, policy):
    def choosing(gpus):
        owners = {f"card{g}-{s}": g for g, s in itertools.product(range(gpus), range(10))}
        places = [(g % 2, g % 8, g % 32) for g in range(gpus)]
        return timed(policies.choose, policy, owners, list(owners), [], 4 * gpus + 1, places)

    medians = bench.compare(choosing(1000), choosing(100), rounds=30, pace=0)
    n_log_n = round(10 * math.log(10_000) / math.log(1000), 1)
    bench.ratio(f"preference ({policy}), 10,000 IDs / 1,000", medians, at_most=n_log_n)
