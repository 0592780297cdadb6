"""Whenever the daemon is killed, a GPU's slices are those of prepared claims and of others."""

import contextlib
import itertools
import random

import pytest

from fastdp.testing import Refused

from harness import until
from mig_node import DYNAMIC, name
from nvidia_node import PLACES, place

OPTIONS = [(profile, start) for profile, (_, starts) in PLACES.items() for start in starts]
MOMENTS = 6  # Before and after each change: of the mode, a GPU instance and a compute instance.


def fit_beside(slices):
    def fits(index, profile, start):
        taken = [(p, n) for i, p, n in slices if i == index]
        is_second = profile.endswith("+me") and any(p == profile for p, _ in taken)
        return not (is_second or any(place(profile, start) & place(*each) for each in taken))

    return [(index, *each) for index in (0, 1) for each in OPTIONS if fits(index, *each)]


class Model:
    def __init__(self, mig, seed):
        self.mig, self.nvidia, self.random = mig, mig.nvidia, random.Random(seed)
        self.gpus = [self.nvidia.plug(), self.nvidia.plug()]
        self.claims, self.theirs = {}, {}  # Each has a GPU's index, a profile and a start.
        self.numbers, self.kills = itertools.count(), 0
        mig.start(DYNAMIC)

    def free(self):
        """A random slice that fits."""
        fitting = fit_beside([*self.claims.values(), *self.theirs])
        return self.random.choice(fitting) if fitting else None

    def prepare(self, moment=0, wanted=None):
        if wanted := wanted or self.free():
            device = name(self.gpus[wanted[0]], *wanted[1:])
            claim = self.mig.allocate(f"c{next(self.numbers)}", device)
            self.claims[claim] = wanted
            self.call(self.mig.plugin.prepare, claim, moment)
            if self.random.random() < 0.7 or not moment:  # Otherwise its pod has gone meanwhile.
                self.check_nodes(claim)
            else:
                self.unprepare(claim=claim)

    def unprepare(self, moment=0, claim=None):
        if claim := claim or (self.claims and self.random.choice(list(self.claims))):
            del self.claims[claim]
            self.call(self.mig.plugin.unprepare, claim, moment)

    def carve(self, _):
        if wanted := self.free():
            is_complete = self.random.random() < 0.7
            uuid = self.nvidia.carve(self.gpus[wanted[0]], *wanted[1:], complete=is_complete)
            self.theirs[wanted] = is_complete and uuid

    def uncarve(self, _):
        if self.theirs:
            index, *option = gone = self.random.choice(list(self.theirs))
            self.nvidia.uncarve(self.gpus[index], *option)
            del self.theirs[gone]

    def reboot(self, _):
        self.mig.reboot(next(self.numbers))
        self.theirs.clear()
        self.mig.start(DYNAMIC)
        for claim in self.claims:
            self.check_nodes(claim)

    def call(self, method, claim, moment):
        """The kubelet does not call again, so the daemon must put things right by itself."""
        self.mig.fuse.write_bytes(bytes(moment))
        with contextlib.suppress(Refused):
            assert not method(claim)[claim.uid].error
        is_burnt = moment and not self.mig.fuse.stat().st_size
        self.mig.fuse.unlink()
        if is_burnt:
            assert self.mig.daemon.wait() == -9
            self.kills += 1
            self.mig.start(DYNAMIC)
        self.check()

    def check_nodes(self, claim):
        index, *option = self.claims[claim]
        nodes, gpu = self.mig.container(claim).nodes, self.gpus[index]
        minors = self.nvidia.caps(gpu, self.nvidia.instances(gpu)[tuple(option)])
        assert [numbers[1] for key, numbers in nodes.items() if "caps" in key] == list(minors)

    def check(self):
        def found():
            by_gpu = enumerate(map(self.nvidia.instances, self.gpus))
            uuids = {uuid for gpu in self.gpus for uuid, *_ in self.nvidia.made(gpu, "slice")}
            instances = {(index, *each) for index, its in by_gpu for each in its}
            return instances, complete <= uuids, len(uuids - complete)

        complete = set(filter(None, self.theirs.values()))
        until(lambda: found() == ({*self.claims.values(), *self.theirs}, True, len(self.claims)))
        cuts = {name(self.gpus[index], *option) for index, *option in fit_beside(self.theirs)}
        whole = {name(self.gpus[index]) for index in {0, 1} - {each[0] for each in self.theirs}}
        self.mig.offers(lambda names: names == {*cuts, *whole, *map(str.lower, complete)})

    def end(self):
        while self.claims:
            self.unprepare()
        until(lambda: not list(self.mig.node.tree.root.glob("state/mig-v1/*")))


@pytest.mark.parametrize("step", ["prepare", "unprepare"])
def test_a_kill_at_each_moment(mig, step):
    model = Model(mig, 0)
    for moment in range(1, MOMENTS + 1):
        model.prepare(moment * (step == "prepare"), (0, "3g.40gb", 4))
        model.unprepare(moment * (step == "unprepare"))
        model.end()
        assert mig.nvidia.mode(model.gpus[0]) == 0
    assert model.kills == MOMENTS


@pytest.mark.parametrize("seed", [1])
def test_random_histories(mig, seed):
    model = Model(mig, seed)
    steps = model.prepare, model.unprepare, model.carve, model.uncarve, model.reboot
    for step in model.random.choices(steps, [10, 7, 3, 2, 0.5], k=60):
        step(model.random.randint(1, 4) * (model.random.random() < 0.2))
        model.check()
    model.end()
    assert model.kills
