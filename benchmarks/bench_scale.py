"""What a call costs on a large node, beside the same on a small one."""

import contextlib
import itertools
import math
import tempfile
import time
from pathlib import Path
from time import perf_counter

import pytest

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.daemon.survey import survey
from fastdp.deviceplugin import policies
from fastdp.deviceplugin.catalog import Catalog
from fastdp.model import PRESENCE, Fault
from fastdp.settings import POLICIES
from fastdp.testing import FakeTree, Kubelet

from fakes import ApiServer
from harness import I915, Node, Queried
from measure import cpu_time, plug, timed


def test_an_update(node, bench):
    plug(node, 80)
    config = to_config(Flags([f"--prefix={node.tree.root}", "--shared-dev-num=125"]))
    snapshot = survey(config)
    catalog = Catalog(snapshot.lists[I915])
    lost = {snapshot.placement.items[3].unit.key: (Fault(PRESENCE, "card3 was removed", 0),)}

    def lose():
        return catalog.listing(snapshot.with_causes({**snapshot.causes, "scan": lost}).faults)

    listing = lose()
    devices = pb.ListAndWatchResponse.FromString(listing).devices
    assert sum(each.health == "Healthy" for each in devices) == 9875
    medians = bench.compare(timed(lose), timed(pb.ListAndWatchResponse.FromString, listing), pace=0)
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


@pytest.fixture
def node_with(tree):
    """Makes further nodes, each with a tree and a kubelet of its own."""
    with contextlib.ExitStack() as stack:

        def make(cards):
            root = stack.enter_context(tempfile.TemporaryDirectory(dir=tree.root.parent))
            node = Node(FakeTree(Path(root)), stack.enter_context(Kubelet()))
            for number in range(cards):
                node.tree.plug(f"{number // 128:04x}:{number % 128:02x}:00.0", render=1000 + number)
            node.api = stack.enter_context(contextlib.closing(ApiServer(node.tree.root)))
            stack.callback(node.close)
            return node

        yield make


def preparing(node, claims):
    """A function that times one more Prepare on a node that has this many claims."""
    node.start("--dra", "--share-mode", "--bypath=links", *node.api.flags)
    driver, names = (
        node.kubelet.wait_for_driver("gpu.intel.com"),
        map("c{}".format, itertools.count()),
    )
    devices = itertools.cycle(next(driver.health()).faults)

    def prepare():
        claim = node.api.share(name := next(names), next(devices), pod=name)
        start = perf_counter()
        assert not driver.prepare(claim)[claim.uid].error
        return claim, perf_counter() - start

    def sample():
        claim, latency = prepare()
        driver.unprepare(claim)
        return latency

    for _ in range(claims):
        prepare()
    return sample


def test_prepare_beside_many_claims(node_with, bench):
    many, few = (preparing(node_with(64), n // 10 if bench.quick else n) for n in (1000, 100))
    medians = bench.compare(many, few, rounds=200)
    bench.ratio("Prepare beside 1,000 claims / 100", medians, at_most=1.25)


def test_prepare_among_many_devices(node_with, bench):
    medians = bench.compare(*(preparing(node_with(n), 64) for n in (640, 64)), rounds=200)
    bench.ratio("Prepare, 640 devices / 64", medians, at_most=1.25)


def allocating(node, *flags):
    node.start(*flags)
    node.kubelet.wait_for(I915)
    return timed(node.kubelet.allocate, I915, ["card3-0"])


def test_allocate_with_cdi(node_with, bench):
    medians = bench.compare(*(allocating(node_with(n), "--cdi") for n in (640, 64)))
    bench.ratio("Allocate with --cdi, 640 devices / 64", medians, at_most=1.25)


def test_allocate_while_links_are_updated(node_with, bench):
    def after_a_change(folders):
        node = node_with(64)
        allocate = allocating(node, "--bypath=links")
        for pair in itertools.islice(itertools.combinations(range(60), 2), folders):
            node.kubelet.allocate(I915, [f"card{number}-0" for number in pair])
        card = node.tree.root / "dev/dri/card63"

        def sample():
            card.unlink() if (is_lost := card.exists()) else card.touch()
            node.kubelet.wait_for(I915, lambda devices: devices.health["card63-0"] != is_lost)
            time.sleep(0.01)  # By now the links are being updated.
            return allocate()

        return sample

    medians = bench.compare(after_a_change(400), after_a_change(1), rounds=30, pace=0.2)
    bench.ratio("Allocate after a change, 400 by-path folders / 1", medians, at_most=2)


@pytest.mark.parametrize("flags", [[], ["--share-mode"]], ids=["whole", "shared"])
@pytest.mark.parametrize("cards", [64, 640])
def test_slices_written_for_a_new_gpu(node_with, bench, cards, flags):
    node = node_with(cards)
    daemon = node.start("--dra", *flags, *node.api.flags)
    daemon.wait_for_log(f"published {cards} devices")
    before = len(node.api.writes())
    node.tree.plug("0000:00:01.0", render=2000)
    daemon.wait_for_log(f"published {cards + 1} devices")
    measure = f"slices written for a new GPU, {cards} {'shared' if flags else 'whole'}"
    bench.judge(measure, len(node.api.writes()) - before, "", at_most=1)


def test_metrics(node_with, bench):
    def scraping(cards):
        """In CPU time, since the server pauses after each reply on purpose."""
        queried = Queried(node_with(cards))

        def sample():
            start = cpu_time(queried.daemon)
            queried.get("/metrics")
            return cpu_time(queried.daemon) - start

        return sample

    medians = bench.compare(scraping(640), scraping(64), rounds=50)
    bench.ratio("CPU of /metrics, 640 devices / 64", medians, at_most=10)
