"""What to do next for one GPU. Pure functions.

Each new case is stored before its action begins, so a kill repeats no step and skips none.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fastdp.heal.case import Case, Phase
from fastdp.model import CURES, PRESENCE, Fault, explain
from fastdp.settings import HealConfig

DAY, STRIKES = 86400.0, 3  # So many strikes in a day quarantine a GPU.
FENCE = 2.5  # Seconds for the kubelet, the scheduler and another instance to hear of a fence.
PROBATION = 1.0  # Seconds for which a repaired GPU must have no fault.
PATIENCE = 120.0  # Seconds for a repair, and as many again for its check.
_ASKED_FOR = 3.0  # Seconds that a repair by hand waits for a holder that is just going.

_BEYOND_US = {"reboot": "only a reboot can repair it", "service": "it needs service by a person"}


class Action(Enum):
    INSPECT = auto()  # Find out `obstacle`.
    ASK = auto()  # Find out `refusal`, by asking the brakes for a turn.
    EVICT = auto()
    REPAIR = auto()
    RESTORE = auto()  # Put back what a killed repair has changed.


class Outcome(NamedTuple):
    is_running: bool
    failure: str = ""


class Seen(NamedTuple):
    now: float
    faults: Sequence[Fault] = ()  # Those that last, and that lose work or have a cure.
    is_ailing: bool = False  # It has any fault at all, or is missing.
    is_present: bool = True  # And nothing that a repair has changed is left to put back.
    is_drained: bool = False  # By an operator.
    movable: Sequence[str] = ()  # The pods that must go, and may be evicted now.
    staying: Sequence[str] = ()  # Why each other one is still there.
    cures: Sequence[str] = ()  # Those that can be applied to it, mildest first.
    outcome: Outcome | None = None  # Of this process's repair of it.
    obstacle: str | None = None  # Why it may not be reset now. Empty if it may.
    reach: tuple[str, ...] = ()  # This and the next come with `obstacle`.
    is_on_offer: bool = False  # Some of what a repair reaches is.
    refusal: str | None = None  # Why it has no turn. Empty if it has one.
    doomed: tuple[str, ...] = ()  # The keys of the units whose work the faults have ended.


Next = tuple[Case, Action | None]


def decide(
    case: Case,
    rules: HealConfig,
    look: Callable[[], Seen],
    inspect: Callable[[Seen], Seen],
    ask: Callable[[], str],
) -> Next:
    """Finds out only what `step` turns out to need, since those two cost the most."""
    seen = look()
    while True:
        match step(case, seen, rules):
            case _, Action.INSPECT:
                seen = inspect(seen)
            case _, Action.ASK:
                refusal = ask()  # That may take a while, so all else is looked at again.
                seen = look()._replace(refusal=refusal)
            case result:
                return result


def step(case: Case, seen: Seen, rules: HealConfig) -> Next:
    case = case._replace(strikes=tuple(each for each in case.strikes if seen.now - each < DAY))
    if case.phase == Phase.REPAIRING:
        return _repairing(case, seen)
    if case.phase == Phase.VERIFYING:
        return _verifying(case, seen, rules), None
    case = _diagnose(case, seen)
    if case.is_by_hand:
        return _treat(case, seen, rules)
    if seen.movable or seen.staying:
        return _drain(case, seen, rules)
    if case.phase == Phase.DRAINING and (seen.is_drained or (seen.faults and case.is_counted)):
        case = case.told(seen.now, "DeviceDrained", "its pods have left")
    if case.is_owed and not case.began and seen.is_present:
        # An operator's repair has failed, but the GPU had no fault before and has none now.
        return case if seen.now < case.since + PROBATION else case.closed(seen.now), None
    if case.is_owed or (case.began and seen.is_ailing):
        return _treat(case, seen, rules)
    return case.closed(seen.now), None


def ask_for_repair(case: Case, cures: Sequence[str], now: float) -> Case:
    """If the driver wants more than we can do, we do the most that we can."""
    asked = case._replace(cure=_cure(case.cure or CURES[0], cures) or cures[-1], is_by_hand=True)
    asked = asked._replace(due=now + _ASKED_FOR)
    return asked.told(now, "RepairRequested", "an operator has asked for a repair")


def pardon(case: Case, now: float) -> Case:
    """An operator says that it is well. Its turn under the brakes still counts."""
    pardoned = case._replace(strikes=(), is_quarantined=False, repaired=0.0).closed(now)
    return pardoned.told(now, "DeviceCleared", "an operator has cleared its record")


def _diagnose(case: Case, seen: Seen) -> Case:
    cures = [fault.cure for fault in seen.faults if fault.cure] + [case.cure] * case.is_owed
    if not case.is_by_hand:
        case = case._replace(cure=max(cures, key=CURES.index, default=""))
    if not seen.faults:
        return case
    if not case.began:
        case = case._replace(began=min(fault.since for fault in seen.faults))
        case = case.told(seen.now, "", explain(seen.faults))
    return case._replace(fault=explain(seen.faults), doomed=seen.doomed)


def _drain(case: Case, seen: Seen, rules: HealConfig) -> Next:
    def wait(*notes: str) -> Next:
        return case.entering(Phase.DRAINING, seen.now, "; ".join([*notes, *seen.staying])), None

    if not seen.movable:
        return wait()
    if not seen.is_drained:  # The brakes are against our own mistakes, and not an operator's.
        if seen.refusal is None:
            return case, Action.ASK
        if seen.refusal:
            return wait(seen.refusal)
    if rules.dry_run:
        then = f", and then apply a {cure}" if (cure := _cure(case.cure, seen.cures)) else ""
        return wait(f"dry run: it would evict {', '.join(seen.movable)}{then}")
    case = case if seen.is_drained else _take_turn(case, seen.now)
    return wait()[0], Action.EVICT


def _treat(case: Case, seen: Seen, rules: HealConfig) -> Next:
    def wait(note: str = "") -> Next:
        if not case.is_by_hand or now < case.due:
            return case.entering(Phase.FAULTED, now, note and f"its repair waits: {note}"), None
        refused = case.told(now, "RepairRefused", f"not repaired: {note or 'repairs are off'}")
        return refused._replace(is_by_hand=False).entering(Phase.FAULTED, now), None

    now, cure = seen.now, _cure(case.cure, seen.cures)
    if case.cure in _BEYOND_US:
        return case.entering(Phase.FAULTED, now, _BEYOND_US[case.cure]), None
    if case.is_quarantined and not case.is_by_hand:
        return wait()
    if not cure and seen.faults and not case.is_by_hand:
        note = f"it needs a {case.cure} by hand" if case.cure else "no cure is known for its fault"
        return case.entering(Phase.FAULTED, now, note), None
    if not cure:
        return wait()
    if case.phase == Phase.FENCED and now < case.due:
        return case, None
    if not case.is_by_hand and now < case.repaired + rules.retry:
        return wait(f"repairs are kept {rules.retry:g}s apart")
    refusal = "" if case.is_by_hand else seen.refusal
    if refusal or seen.obstacle:
        return wait(refusal or str(seen.obstacle))
    if seen.obstacle is None or refusal is None:
        return case, Action.INSPECT if seen.obstacle is None else Action.ASK
    if rules.dry_run:
        note = f"dry run: it would apply a {cure}"
        return case._replace(is_by_hand=False).entering(Phase.FAULTED, now, note), None
    case = case if case.is_by_hand else _take_turn(case, now)
    if case.is_quarantined and not case.is_by_hand:
        return wait()
    # Only a look from behind the fence shows that no pod can come in time to be harmed.
    if (case.phase, case.reach) != (Phase.FENCED, seen.reach):
        fenced = case._replace(reach=seen.reach, due=now + FENCE * seen.is_on_offer)
        return fenced.entering(Phase.FENCED, now), None
    case = case._replace(cure=cure, is_owed=True, repaired=now).entering(Phase.REPAIRING, now)
    return case.told(now, "RepairStarted", f"applying a {cure}"), Action.REPAIR


def _repairing(case: Case, seen: Seen) -> Next:
    now, outcome = seen.now, seen.outcome
    if not outcome:  # A kill says nothing against this cure, so it is tried again at once.
        return case._replace(repaired=0.0, since=now), Action.RESTORE
    if outcome.is_running:
        if now < case.since + PATIENCE or case.cure == "reboot":
            return case, None
        # It may still go ahead at any time, so the fence stays.
        stuck = case._replace(cure="reboot", is_by_hand=False, note=_BEYOND_US["reboot"])
        why = f"its {case.cure} is stuck: reboot the node, and then run `fastdp clear`"
        return _quarantine(stuck, now, why), None
    if outcome.failure:
        return _fail(case, seen, outcome.failure), None
    return case._replace(due=0.0).entering(Phase.VERIFYING, now), None


def _verifying(case: Case, seen: Seen, rules: HealConfig) -> Case:
    now = seen.now
    if seen.is_present and not seen.is_ailing:
        if now < (due := case.due or now + PROBATION):
            return case._replace(due=due)
        done = case.told(now, "DeviceRepaired", "it has passed its check")
        return (done._replace(is_quarantined=False) if case.is_by_hand else done).closed(now)
    # The repair itself makes it vanish, and the scan that ends the old faults may lag.
    new = [each for each in seen.faults if each.since > case.repaired and each.check != PRESENCE]
    if new or now > case.since + PATIENCE + rules.hold_down:
        why = explain(new or seen.faults) or "it has not come back in good health"
        return _fail(case, seen, f"it failed its check: {why}")
    return case._replace(due=0.0)


def _fail(case: Case, seen: Seen, why: str) -> Case:
    stronger = [each for each in seen.cures if CURES.index(each) > CURES.index(case.cure)]
    failed = case.told(seen.now, "RepairFailed", why)._replace(
        cure=stronger[0] if stronger and case.repaired else case.cure,
        fault=why,
        is_by_hand=False,
        is_counted=True,
    )
    return _strike(failed, seen.now).entering(Phase.FAULTED, seen.now)


def _cure(asked: str, cures: Sequence[str]) -> str | None:
    """The mildest that does at least what the driver has asked for."""
    enough = CURES[CURES.index(asked) :] if asked else ()
    return next((each for each in cures if each in enough), None)


def _take_turn(case: Case, now: float) -> Case:
    counted = case._replace(acted=now, is_counted=True)
    return counted if case.is_counted else _strike(counted, now)


def _strike(case: Case, now: float) -> Case:
    case = case._replace(strikes=(*case.strikes, now))
    if len(case.strikes) < STRIKES or case.is_quarantined:
        return case
    why = f"it has failed {len(case.strikes)} times in a day"
    return _quarantine(case, now, f"{why}, so it stays out of service until you repair or clear it")


def _quarantine(case: Case, now: float, why: str) -> Case:
    return case._replace(is_quarantined=True).told(now, "DeviceQuarantined", why)
