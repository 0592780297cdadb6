"""The stored cases."""

import json
import math

from fastdp.heal import machine, story
from fastdp.heal.case import Case, Entry, Identity, Phase
from fastdp.heal.store import Store
from fastdp.settings import HealConfig

from harness import mutations

RULES = HealConfig(frozenset(["repair"]), False, 4, 10, 600, 60, "")
CASE = Case(
    Identity("0000:03:00.0", "card0", "0000:03:00.0", "a.io/b", "drm"),
    "boot",
    Phase.REPAIRING,
    cure="rebind",
    is_owed=True,
    reach=("0000:04:00.0",),
    strikes=(1.0,),
    history=(Entry(1.0, "RepairStarted", "applying a rebind"),),
)


def test_a_reboot_ends_a_repair_but_not_its_record(tmp_path):
    Store(str(tmp_path), "boot").save(CASE)
    assert list(Store(str(tmp_path), "boot").cases.values()) == [CASE]
    (after,) = Store(str(tmp_path), "another").cases.values()
    assert (after.phase, after.is_owed, after.strikes) == (Phase.SERVING, False, CASE.strikes)


def test_a_damaged_case_is_set_aside_or_does_no_harm(tmp_path):
    Store(str(tmp_path), "boot").save(CASE)
    (path,) = tmp_path.glob("heal-v1/cases/*")
    for record in mutations(json.loads(path.read_text())):
        path.write_text(json.dumps(record))
        for case in Store(str(tmp_path), "boot").cases.values():
            assert all(0 <= time < 2**37 for time in (case.since, case.due, case.repaired))
            seen = machine.Seen(2.0, cures=("rebind",), outcome=machine.Outcome(False, "no"))
            case, _ = machine.step(case, seen, RULES)
            faults = story.faults({"gpu": case}, dry_run=False).values()
            assert all(math.isfinite(fault.since) for each in faults for fault in each)
