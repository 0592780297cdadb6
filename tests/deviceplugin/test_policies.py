import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdp import settings as config
from fastdp.deviceplugin.policies import POLICIES, choose
from fastdp.deviceplugin.topology import best_connected


def owners_of(free):
    return {f"{gpu}-{share}": gpu for gpu, count in enumerate(free) for share in range(count)}


def taken(policy, free, size, must_include=(), places=None):
    owners = owners_of(free)
    return Counter(
        owners[each]
        for each in choose(
            policy, owners, list(owners), must_include, size, places or [()] * len(free)
        )
    )


frees = st.lists(st.integers(0, 6), min_size=1, max_size=6)


def test_every_configurable_policy_exists():
    assert tuple(POLICIES) == config.POLICIES


@pytest.mark.parametrize("policy", POLICIES)
@given(free=frees, data=st.data())
def test_any_choice_is_valid(policy, free, data):
    owners = owners_of(free)
    available = data.draw(st.lists(st.sampled_from([*owners, "odd", "new"]), unique=True))
    must_include = available[: data.draw(st.integers(0, len(available)))]
    size = data.draw(st.integers(len(must_include), len(available)))
    places = [data.draw(st.lists(st.booleans(), max_size=3).map(tuple)) for _ in free]
    chosen = choose(policy, owners, available, must_include, size, places)
    assert len(chosen) == len(set(chosen)) == size
    assert set(must_include) <= set(chosen) <= set(available)
    assert chosen == choose(policy, owners, available[::-1], must_include, size, places)


@given(free=frees, size=st.integers(1, 20))
def test_packed_uses_the_fewest_gpus_and_the_tightest_fit(free, size):
    size = min(size, sum(free))
    choices = (some for count in range(7) for some in itertools.combinations(free, count))
    best = min((len(some), sum(some)) for some in choices if sum(some) >= size)
    gpus = taken("packed", free, size)
    assert (len(gpus), sum(free[gpu] for gpu in gpus)) == best


@given(free=frees, size=st.integers(1, 20))
def test_none_uses_the_most_gpus(free, size):
    assert len(taken("none", free, size)) == min(size, sum(map(bool, free)))


@pytest.mark.parametrize(
    ("policy", "free", "size", "must_include", "expected"),
    [
        ("packed", [5, 2, 3], 2, [], {1: 2}),
        ("packed", [5, 2, 3], 8, [], {0: 5, 2: 3}),
        ("packed", [5, 2, 3], 2, ["0-4"], {0: 2}),
        ("packed", [1, *[3] * 12], 34, [], {0: 1, **dict.fromkeys(range(1, 12), 3)}),
        ("balanced", [1, 4, 3], 3, [], {1: 2, 2: 1}),
        ("none", [4, 4], 2, ["0-3"], {0: 1, 1: 1}),
    ],
)
def test_examples(policy, free, size, must_include, expected):
    assert taken(policy, free, size, must_include) == expected


SWITCH, OTHER, FAR = (0, "root", "port1", "switch"), (0, "root", "port2"), (1, "root2", "port")
PLACES = [(*FAR, 1), OTHER, (*SWITCH, 1), (1, "root3"), (*SWITCH, 2)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("size", "must_include", "expected"),
    [(2, [], {2, 4}), (3, [], {1, 2, 4}), (2, ["0-0"], {0, 3}), (2, ["4-0"], {2, 4})],
)
def test_several_gpus_are_the_closest(policy, size, must_include, expected):
    assert taken(policy, [1] * 5, size, must_include, PLACES).keys() == expected


@pytest.mark.parametrize("policy", ["none", "balanced", "distributed"])
@pytest.mark.parametrize(("free", "size"), [([1, 3, 1, 2], 2), ([4, 4, 4, 3], 4)])
def test_a_container_gets_different_gpus(policy, free, size):
    assert len(taken(policy, free, size)) == size


@given(free=frees, size=st.integers(1, 6))
def test_distributed_takes_the_emptiest_gpus_once_each(free, size):
    best = sorted(filter(None, free), reverse=True)[:size]
    gpus = taken("distributed", free, len(best))
    assert sorted((free[gpu] for gpu in gpus), reverse=True) == best


def partitions(free, size):
    """How many it takes from each of eight linked MI300s, four on each NUMA node."""
    gpus = [gpu for gpu, count in enumerate(free) for _ in range(count)]
    scores = {
        (a, b): 1000 if gpus[a] == gpus[b] else 30 + (gpus[a] // 4 == gpus[b] // 4)
        for a, b in itertools.permutations(range(len(gpus)), 2)
    }
    owners = {str(index): index for index in range(len(gpus))}
    chosen = choose("none", owners, list(owners), [], size, [()] * len(gpus), scores)
    return Counter(gpus[int(each)] for each in chosen)


def test_no_whole_gpu_is_broken_up_needlessly():
    assert partitions([8] * 7 + [7], 1) == {7: 1}
    assert partitions([7, 7, 7, 7, 8, 8, 8, 5], 10) == {4: 8, 7: 2}
    assert partitions([8, 8, 1, 5], 12) == {0: 8, 3: 4}


@given(data=st.data(), count=st.integers(2, 8))
def test_no_set_is_better_connected(data, count):
    pairs = list(itertools.combinations(range(count), 2))
    scores = {pair: data.draw(st.sampled_from([10, 20, 100])) for pair in pairs}
    scores |= {(b, a): score for (a, b), score in scores.items()}
    size = data.draw(st.integers(2, count))
    held = list(range(data.draw(st.integers(0, size - 1))))

    def total(devices):
        return sum(scores[pair] for pair in itertools.combinations(devices, 2))

    rivals = (s for s in itertools.combinations(range(count), size) if set(held) <= set(s))
    assert total(best_connected(scores, range(count), held, size)) == max(map(total, rivals))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], [1, 1]), (["--allocation-policy=none"], [1, 1]), (["--allocation-policy=balanced"], [2])],
)
def test_nvidias_shares_come_from_different_gpus(node, nvidia, flags, expected):
    first, second = nvidia.plug().uuid, nvidia.plug().uuid
    node.start("--resource=nvidia.com/gpu", "--shared-dev-num=4", *flags)
    node.kubelet.wait_for("nvidia.com/gpu")
    free = [*(f"{first}::{share}" for share in range(4)), f"{second}::0"]
    chosen = node.kubelet.prefer("nvidia.com/gpu", 2, available=free)
    assert list(Counter(each.partition(":")[0] for each in chosen).values()) == expected
