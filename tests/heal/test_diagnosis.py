"""Which faults count, and whose case they are."""

import pytest

from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.daemon.survey import survey
from fastdp.heal.case import Identity
from fastdp.heal.diagnosis import Cause, Patient, examine
from fastdp.inventory import verdicts
from fastdp.model import Fault


def test_a_polled_fault_must_last_without_a_break():
    def counts_at(time):
        patient = Patient(Identity("gpu"), causes=[Cause(held["bus"].fault, {"gpu"})])
        return bool(patient.lasting(time, poll_period=5).faults)

    held = {}
    for time, reading in (100, "off the bus"), (105, None), (110, "off the bus"):
        held = verdicts.on_reading(held, "bus", reading, verdicts.Moment(time, time), 15)
    assert [counts_at(time) for time in (110, 115, 118)] == [False, False, True]


@pytest.mark.parametrize(("check", "is_one_case"), [("bus", True), ("temperature", False)])
def test_a_vfs_fault_is_its_pfs_only_if_that_has_failed(tree, check, is_one_case):
    vf = tree.plug("0000:03:00.1", pf=(pf := tree.plug(vfs=1)))
    faults = {pf.address: (Fault(check, "", 1),), vf.address: (Fault("wedge", "", 1),)}
    snapshot = survey(to_config(Flags([f"--prefix={tree.root}"]))).with_causes({"health": faults})
    assert (vf.address not in examine(snapshot, {}, set())) == is_one_case
