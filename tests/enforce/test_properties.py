"""The rules of eviction, under any order of samples, restarts and failures of the API server."""

import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastdp.allocations.shares import Status
from fastdp.cluster.api import Api
from fastdp.cluster.pods import Pods
from fastdp.enforce.evictor import Evictor
from fastdp.enforce.monitor import NO_EVIDENCE
from fastdp.enforce.offences import Gpu, examine
from fastdp.inventory.terms import Allocation, Holder, Terms
from fastdp.model import Container, Sample, Use

from tenants import PODS, EvictingServer

GRACE, MAX_AGE, SHARE = 4, 3, 4  # Each pod holds one of 4 IDs, and so 4 of the GPU's 16 bytes.
NAMES = ("a", "b", "c")


def holding(container, count, *, of):
    ids = tuple(f"{container.pod}-{number}" for number in range(count))
    terms = Terms("a.io/b", "same", "a.io/b", "card0", "key", of, frozenset(), frozenset())
    return Allocation(Holder(container.pod, terms.plugin, ids, (container,)), terms, ids)


class World:
    """One GPU and a clock. It is the evictor's source of evidence, and checks each eviction."""

    def __init__(self, server, pods):
        self.server, self.pods, self.now = server, pods, 0.0
        server.events.clear(), server.evicted.clear(), server.protected.clear()
        self.fail(None)
        self.uids, self.used, self.history = {}, {}, {}
        for name in NAMES:
            self.replace(name)
        self.restart()

    def evidence(self):
        return self._evidence

    def recheck(self):
        pass

    def why_unmeasured(self):
        return Status()

    def restart(self):
        self._evidence = NO_EVIDENCE
        self.evictor = Evictor(
            self, self.pods, id, grace=GRACE, max_age=MAX_AGE, clock=lambda: self.now
        )

    def replace(self, name):
        """A new pod takes the name, and starts with no memory."""
        uid = self.uids[name] = f"{name}{len(self.history)}"
        self.used[name], self.history[uid] = 0, []
        self.server.add_pod(name, uid, container=uid)

    def use(self, name, size):
        self.used[name] = size

    def fail(self, how):
        self.server.down, self.server.loses_replies = how == "down", how == "lost"

    def protect(self, name):
        self.server.protected ^= {name}

    def wait(self, seconds):
        self.now += seconds

    def sample(self):
        self.now += 1
        owners = {name: Container("team", name, "main") for name in NAMES}
        uses = [Use(owners[name], "gpu", {}, {"vram": self.used[name]}) for name in NAMES]
        holders = [holding(owners[name], 1, of=4) for name in NAMES]
        sample = Sample(self.now, uses, {owners[name]: {self.uids[name]} for name in NAMES})
        findings = examine([Gpu("card0", 4 * SHARE, holders, uses)], compute=False)
        self._evidence = self._evidence.after(sample, findings, MAX_AGE)
        for name in NAMES:
            self.history[self.uids[name]].append((self.now, self.used[name]))

    def act(self):
        before = len(self.server.evicted)
        self.evictor.act()
        for uid in self.server.evicted[before:]:
            self._check(uid)

    def run(self, seconds):
        for _ in range(seconds):
            self.sample(), self.act()

    def _check(self, uid):
        samples = self.history[uid]
        later = self.now
        for time, used in reversed(samples):  # Fresh samples show it over for the whole grace.
            assert used > SHARE
            assert later - time <= MAX_AGE
            if samples[-1][0] - (later := time) >= GRACE:
                break
        else:
            raise AssertionError(f"{uid} was not watched for the whole grace")
        assert any(each["involvedObject"]["uid"] == uid for each in self.server.events)
        pods = (self.server.objects[f"{PODS}/{name}"]["metadata"] for name in NAMES)
        assert [pod["uid"] for pod in pods if "deletionTimestamp" in pod] == [uid]
        assert self.server.evicted.count(uid) == 1


names = st.sampled_from(NAMES)
steps = st.one_of(
    st.tuples(st.just("use"), names, st.sampled_from([0, SHARE, SHARE + 1, 3 * SHARE])),
    st.tuples(st.just("run"), st.integers(1, 8)),
    st.tuples(st.sampled_from(["sample", "act", "restart"])),
    st.tuples(st.sampled_from(["replace", "protect"]), names),
    st.tuples(st.just("fail"), st.sampled_from([None, "down", "lost"])),
    st.tuples(st.just("wait"), st.sampled_from([1, MAX_AGE, 100])),
)
WARNED = [("use", "a", 9), ("run", 6)]  # One more second would evict it.


def test_only_a_pod_that_stays_over_its_share_is_evicted():
    @settings(max_examples=120)
    @given(st.lists(st.integers(0, 3 * SHARE), min_size=3, max_size=3), st.lists(steps, min_size=8))
    @example([0, 0, 0], [*WARNED, ("sample",), ("wait", 100), ("act",)])
    @example([0, 0, 0], [*WARNED, ("wait", 100), ("run", 3)])
    @example([0, 0, 0], [*WARNED, ("replace", "a"), ("act",), ("use", "a", 9), ("run", 2)])
    @example([0, 9, 0], [*WARNED, ("fail", "lost"), ("run", 1), ("restart",), ("run", 20)])
    def check(sizes, script):
        world = World(server, pods)
        world.used = dict(zip(NAMES, sizes, strict=True))
        for name, *arguments in script:
            getattr(world, name)(*arguments)

        # Doing nothing would pass so far. Once all is well again, an offender has to go.
        world.fail(None), server.protected.clear()
        for name in NAMES:
            world.replace(name)
        world.use("b", SHARE + 1)
        world.run(4 * GRACE)
        assert server.evicted[-1:] == [world.uids["b"]]

    with tempfile.TemporaryDirectory() as folder:
        server = EvictingServer(Path(folder))
        pods = Pods(Api(str(server.kubeconfig)), "n1")
        try:
            check()
        finally:
            server.close()


@given(st.lists(st.tuples(st.integers(1, 2), st.floats(0, 1), st.integers(0, 16)), max_size=4))
def test_no_sample_shows_an_offence_by_a_pod_within_its_share(pods):
    owners = [Container("team", str(index), "main") for index in range(len(pods))]
    pairs = list(zip(owners, pods, strict=True))
    holders = [holding(o, n, of=8) for o, (n, _, _) in pairs]
    uses = [Use(o, "gpu", {"render": busy}, {"vram": size}) for o, (_, busy, size) in pairs]
    for offence in examine([Gpu("card0", 16, holders, uses)], compute=True).offences:
        ids, busy, size = pods[int(offence.tenant.pod)]
        if offence.of == "memory":
            assert size > 2 * ids
        else:
            assert busy > ids / 8
            assert any(0 < busy < ids / 8 for ids, busy, _ in pods)
