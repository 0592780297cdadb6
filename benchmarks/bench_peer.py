"""Beside generic-device-plugin, if PEER names its binary."""

import random
import statistics
import time

import pytest

from judged import PEER, fastdp, peer

POLL_PERIOD = 5  # Seconds between the peer's looks at its devices.
pytestmark = [
    pytest.mark.skipif(not PEER, reason="make bench PEER=path/to/generic-device-plugin"),
    pytest.mark.timeout(600),
]


@pytest.fixture
def both(rig):
    rigs = rig(fastdp), rig(peer)
    for each in rigs:
        each.start()
    return rigs


def spread(period, count):
    """Delays that fall evenly over a period, in a shuffled order."""
    return iter(random.Random(1).sample([(n + 0.5) * period / count for n in range(count)], count))


def median_of(count, sample):
    """The peer is slow, so it gets few rounds. This keeps one cold sample of ours from deciding."""
    return lambda: statistics.median(sample() for _ in range(count))


def test_device_lost(bench, both):
    (ours, theirs), delays = both, spread(POLL_PERIOD, rounds := 5)

    def our_loss():
        seconds = ours.unplug()
        ours.restore()
        return seconds

    def their_loss():
        theirs.process.stop()
        theirs.start()  # Its period runs from its start.
        time.sleep(next(delays))
        seconds = theirs.unplug()
        theirs.restore_files()
        return seconds

    medians = bench.compare(median_of(21, our_loss), their_loss, rounds=rounds, warmup=0)
    bench.speedup("peer / us: GPU lost -> list", medians, at_least=3000)


def test_kubelet_restart(bench, both):
    (ours, theirs), delays = both, spread(1, rounds := 3)  # It looks for its socket every second.

    def restart(rig, delay=0):
        rig.stop_kubelet()
        time.sleep(0.2 + delay)
        return rig.start_kubelet()

    medians = bench.compare(
        median_of(5, lambda: restart(ours)),
        lambda: restart(theirs, next(delays)),
        rounds=rounds,
        warmup=0,
    )
    bench.speedup("peer / us: kubelet restart -> list", medians, at_least=300)


def test_allocate(bench, both):
    medians = bench.compare(*(each.allocate for each in both), rounds=200, pace=0)
    bench.speedup("peer / us: Allocate", medians)


def test_start(bench, rig):
    medians = bench.compare(rig(fastdp).start_and_stop, rig(peer).start_and_stop, rounds=5)
    bench.speedup("peer / us: start -> list", medians)
