"""The rules that take time, with the clock as an argument."""

from fastdp.health.uevents import on_signal
from fastdp.host import devscan
from fastdp.inventory import verdicts as rules
from fastdp.inventory.verdicts import Moment


def at(seconds):
    return Moment(1000 + seconds, seconds)


def after(*signals):
    verdicts = {}
    for signal in signals:
        verdicts = on_signal(verdicts, signal, "", at(0), hold_down=15)
    return verdicts


def test_a_gpu_at_its_limit_does_not_flap():
    verdicts = {}
    for second in range(0, 100, 5):
        reason = None if second % 15 else f"hot at {second}"
        verdicts = rules.on_time(verdicts, at(second))
        verdicts = rules.on_reading(verdicts, "temperature", reason, at(second), hold_down=15)
        assert verdicts["temperature"].fault[:3] == ("temperature", "hot at 0", 1000)
    assert rules.on_time(verdicts, at(109))
    assert not rules.on_time(verdicts, at(110))  # good since 95


def test_a_reset_that_never_finishes_lasts():
    resetting = after(devscan.RESET_BEGUN)
    assert rules.on_time(resetting, at(59)) == resetting
    failed = rules.on_time(resetting, at(60))
    assert failed["reset"].fault[:3] == ("reset", "a reset never finished", 1060)
    assert rules.on_time(failed, at(1e9)) == failed
    assert on_signal(failed, devscan.RESET_DONE, "", at(61), 15) == {}


def test_only_a_recovery_that_began_can_fail_for_good():
    assert not rules.on_time(after(devscan.AER_FAILED, devscan.AER_FAILED), at(15))
    assert not rules.on_time(after(devscan.AER_BEGUN), at(60))
    failed = after(devscan.AER_BEGUN, devscan.AER_FAILED, devscan.AER_FAILED)
    assert rules.on_time(failed, at(1e9))["aer"].fault.reason == "PCIe error recovery failed"


def test_a_finished_reset_does_not_clear_a_wedge():
    assert after(devscan.RESET_BEGUN, devscan.WEDGED, devscan.RESET_DONE).keys() == {"wedge"}
