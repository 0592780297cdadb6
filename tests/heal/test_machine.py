"""The pure state machine and the brakes, under any order of faults, pods, kills and failures."""

from collections import Counter
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from fastdp.heal import brakes, machine, story
from fastdp.heal.case import Case, Identity, Phase
from fastdp.heal.machine import Action, Outcome, Seen
from fastdp.model import Fault
from fastdp.settings import HealConfig

RULES = HealConfig(frozenset(["evict", "repair"]), False, 2, 3, 20, 3, "a/b")
GPUS = [f"{node}{number}" for node in "ab" for number in range(3)]
CURES = "rebind", "bus-reset"
EVENTS = (
    *("wedge", "wedge", "ail", "pod", "pod", "end", "process", "budget", "rot", "stall"),
    *("kill", "crash", "outage", "lose", "race", "race", "by_hand", "clear", "wait", "wait"),
)


def reach(gpu):
    """The first two of each node are a hive."""
    return (gpu,) if gpu[1] == "2" else (f"{gpu[0]}0", f"{gpu[0]}1")


class World:
    """Two nodes. Only `cases` and `ledger` outlast a kill. It checks each action as it is taken."""

    def __init__(self):
        self.now, self.ledger, self.log = 1000.0, brakes.Ledger(), []
        self.cases = {gpu: Case(Identity(gpu, gpu)) for gpu in GPUS}
        self.faults, self.pods, self.leaving, self.calls = {}, {}, set(), {}
        self.unbound, self.evictions, self.serial = set(), Counter(), 0
        # Each of these has the GPUs, or for `outage` the nodes, for which it is so.
        self.on = {name: set() for name in EVENTS}

    def apply(self, event, gpu):
        case = self.cases[gpu]
        if event in ("wedge", "ail"):
            fault = Fault(event, event, self.now, cure="rebind", loses_work=event == "wedge")
            self.faults.setdefault(gpu, fault)
        elif event == "pod":
            self.admit(gpu)
        elif event == "end" and gpu in self.pods:
            del self.pods[gpu]
        elif event == "kill":
            self.kill(gpu[0])
        elif event == "by_hand" and not case.is_under_repair:
            self.cases[gpu] = machine.ask_for_repair(case, CURES, self.now)
        elif event == "clear" and not case.is_under_repair:
            self.cases[gpu] = machine.pardon(case, self.now)
        elif event == "wait":
            self.run(4)
        else:
            self.on[event] ^= {gpu[0] if event == "outage" else gpu}
        self.run(1)

    def admit(self, gpu):
        if gpu not in self.out_of_service() and gpu not in self.pods:
            self.serial += 1
            self.pods[gpu] = f"pod{self.serial}"

    def out_of_service(self):
        return self.faults.keys() | story.faults(self.cases, dry_run=False).keys() | self.unbound

    def kill(self, node):
        self.calls = {gpu: call for gpu, call in self.calls.items() if gpu[0] != node}

    def run(self, rounds):
        for _ in range(rounds):
            self.now += 1
            for gpu in GPUS:
                self.finish(gpu)
                self.advance(gpu)

    def finish(self, gpu):
        action, outcome = self.calls.get(gpu, (None, Outcome(False)))
        if outcome.is_running and gpu not in self.on["stall"]:
            self.unbound.discard(gpu)
            if action == Action.REPAIR:
                self.faults.pop(gpu, None)
                if gpu in self.on["rot"]:
                    self.faults[gpu] = Fault("wedge", "again", self.now, cure="rebind")
            self.calls[gpu] = action, Outcome(False, "killed" * (action == Action.RESTORE))

    def advance(self, gpu):
        before = self.cases[gpu]
        senses = (partial(each, gpu) for each in (self.look, self.inspect, self.ask))
        case, action = machine.decide(before, RULES, *senses)
        if gpu in self.on["race"] and case.is_under_repair:
            self.on["race"].remove(gpu)  # A pod comes just before the new case takes effect.
            for each in reach(gpu):
                self.admit(each)
        self.cases[gpu] = case
        if case.phase != Phase.REPAIRING:
            self.calls.pop(gpu, None)
        if action and gpu in self.on["crash"]:  # Between storing the case and acting on it.
            self.on["crash"].remove(gpu)
            self.kill(gpu[0])
        elif action:
            self.act(gpu, action, before)

    def look(self, gpu):
        fault, pod = self.faults.get(gpu), self.pods.get(gpu)
        doomed = [pod] if pod and fault and fault.loses_work else []
        stays = pod in self.leaving or gpu in self.on["budget"] or gpu[0] in self.on["outage"]
        return Seen(
            self.now,
            [fault] if fault else [],
            is_ailing=bool(fault) or gpu in self.unbound,
            is_present=gpu not in self.unbound,
            **{"staying" if stays else "movable": doomed},
            cures=CURES,
            outcome=self.calls.get(gpu, (None, None))[1],
        )

    def inspect(self, gpu, seen):
        others = [c for g, c in self.cases.items() if g[0] == gpu[0] and g != gpu]
        is_held = {*reach(gpu)} & (self.pods.keys() | self.on["process"])
        return seen._replace(
            obstacle="busy" if is_held or any(each.is_under_repair for each in others) else "",
            reach=reach(gpu),
            is_on_offer=bool({*reach(gpu)} - self.out_of_service()),
        )

    def ask(self, gpu):
        acted = {each: case.acted for each, case in self.cases.items() if each[0] == gpu[0]}
        if refusal := brakes.on_node(acted, gpu, self.now, RULES):
            return refusal
        if gpu[0] in self.on["outage"]:
            return "no answer"
        self.ledger, refusal = brakes.on_fleet(self.ledger, gpu, self.now, RULES)
        return "the reply was lost" if gpu in self.on["lose"] else refusal

    def act(self, gpu, action, before):
        if action == Action.EVICT:
            assert self.faults[gpu].loses_work
            self.evictions[self.pods[gpu]] += 1
            assert self.evictions[self.pods[gpu]] == 1
            self.leaving.add(self.pods[gpu])
        else:
            self.calls[gpu] = action, Outcome(True)
        if action == Action.REPAIR:
            assert not {*reach(gpu)} & (self.pods.keys() | self.on["process"])
            assert before.is_by_hand or not before.is_quarantined
            self.unbound.add(gpu)
        if action != Action.RESTORE and not before.is_by_hand:
            assert not self.ledger.pulled
            self.log.append((self.now, gpu))
            recent = {each for time, each in self.log if self.now - time < RULES.window}
            assert len(recent) <= RULES.fleet_limit
            assert sum(each[0] == gpu[0] for each in recent) <= RULES.node_limit


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(EVENTS), st.sampled_from(GPUS)), min_size=30, max_size=60)
)
def test_no_reset_under_a_holder_and_no_brake_overrun(events):
    world = World()
    for event, gpu in events:
        world.apply(event, gpu)
    # Once all trouble is over, each GPU is back in service or in quarantine.
    world.on, world.pods = {name: set() for name in EVENTS}, {}
    for _ in range(4):
        world.now += RULES.window
        world.ledger = world.ledger._replace(pulled="")
        world.run(15)
    assert not world.unbound
    assert world.out_of_service() == {gpu for gpu in GPUS if world.cases[gpu].is_quarantined}


def test_a_repair_that_hangs_keeps_its_fence_and_asks_for_a_reboot():
    world = World()
    world.apply("stall", "a0"), world.apply("wedge", "a0")
    world.run(int(machine.PATIENCE) + 10)
    faults = story.faults(world.cases, dry_run=False)
    assert faults.keys() == {"a0", "a1"}
    assert [fault.cure for fault in faults["a0"]] == [None, "reboot"]


def test_a_gpu_that_never_comes_back_fails_its_check():
    case = Case(Identity("a0"), phase=Phase.VERIFYING, cure="rebind", is_owed=True, repaired=1.0)
    gone = Seen(machine.PATIENCE + 1, is_ailing=True, is_present=False, cures=CURES)
    assert machine.step(case, gone._replace(now=5), RULES) == (case, None)
    failed, _ = machine.step(case, gone, RULES)
    assert (failed.phase, failed.cure, failed.is_owed) == (Phase.FAULTED, "bus-reset", True)
