"""Which faults count, and whose case they are."""

import pytest

from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.daemon.survey import survey
from fastdp.heal.case import Identity
from fastdp.heal.diagnosis import Cause, Patient, examine
from fastdp.inventory import verdicts
from fastdp.model import Fault


def test_a_polled_fault_counts_once_two_polls_in_a_row_have_found_it():
    held, counted = {}, []
    for time, reading in enumerate(["off the bus", None, "off the bus", "off the bus", None]):
        held = verdicts.on_reading(held, "bus", reading, verdicts.Moment(time, time), 15)
        fault = held["bus"].fault._replace(is_passing=not reading)
        counted.append(bool(Patient(Identity("a"), None, [Cause(fault, {"a"})]).lasting(99).faults))
    assert counted == [False, False, False, True, False]


@pytest.mark.parametrize(("check", "is_one_case"), [("bus", True), ("temperature", False)])
def test_a_vfs_fault_is_its_pfs_only_if_that_has_failed(tree, check, is_one_case):
    vf = tree.plug("0000:03:00.1", pf=(pf := tree.plug(vfs=1)))
    faults = {pf.address: (Fault(check, "", 1),), vf.address: (Fault("wedge", "", 1),)}
    snapshot = survey(to_config(Flags([f"--prefix={tree.root}"]))).with_causes({"health": faults})
    assert (vf.address not in examine(snapshot, {}, set())) == is_one_case
