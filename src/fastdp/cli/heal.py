"""`fastdp drain` and `fastdp repair`. Each asks the daemon, and shows its progress to the end."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from fastdp.cli.cordon import cordon
from fastdp.model import Error
from fastdp.observe.control import call_daemons
from fastdp.parsing import values
from fastdp.runtime.text import one_line
from fastdp.settings import Config

_POLL, _REPAIR = 0.2, 600.0  # Seconds.
_RESTART = 30.0  # Seconds to wait for a daemon that has gone. The next one takes up its work.


def drain(config: Config, device: str, reason: str) -> None:
    _require(config.state_dir, "evict")
    list(call_daemons(config.state_dir, "look_again"))
    for name in cordon(config, device, reason, drains=True):
        shown: dict[str, bool] = {}
        for answers in _poll(config.state_dir, "drain", name):
            # In an update, only the instance in charge knows why a pod stays.
            waits = max(
                (each["waits"] for each in answers), key=lambda w: (sum(w.values()), len(w))
            )
            for line in sorted(waits.keys() - shown.keys()):
                _show(line)
            if not (shown := waits):
                break
            if not any(each["is_on"] for each in answers):
                raise Error(f"{name} still has pods, and is no longer being drained")
            if all(waits.values()):
                raise Error(f"{name} stays cordoned, and has pods that fastdp may not evict")
        _show(f"drained {name}")


def repair(state_dir: str, device: str) -> None:
    _require(state_dir, "repair")
    name, asked_at = device.strip(), time.time()
    with contextlib.suppress(Error):
        name = values.address(name)
    if not (gpu := next(filter(None, _ask(state_dir, "repair", name)), None)):
        raise Error(f"the daemon serves no device {device!r}; see `fastdp list`")
    deadline = time.monotonic() + _REPAIR
    for reports in _poll(state_dir, "healing"):
        if time.monotonic() > deadline:
            raise Error(f"the repair has not ended within {_REPAIR:g}s; see `fastdp status`")
        cases = (each for report in reports for each in report["devices"])
        entries = (
            entry for each in cases if each["key"] == gpu["key"] for entry in each["history"]
        )
        for entry in sorted(entries, key=lambda each: each["unix_time"]):
            if entry["unix_time"] > asked_at and entry["reason"] != "RepairRequested":
                asked_at, line = entry["unix_time"], f"{gpu['name']}: {entry['text']}"
                if entry["reason"] in ("RepairRefused", "RepairFailed", "DeviceQuarantined"):
                    raise Error(line)
                _show(line)
                if entry["reason"] == "DeviceRepaired":
                    return


def _require(state_dir: str, means: str) -> None:
    if not (reports := list(call_daemons(state_dir, "healing"))):
        raise Error(f"no running daemon answers in --state-dir {state_dir}")
    if not (able := [each for each in reports if each and means in each["means"]]):
        raise Error(f"the daemon needs --heal {means} (in the chart, heal.means)")
    if all(each["dry_run"] for each in able):
        raise Error("the daemon has --heal-dry-run, and so does nothing")


def _ask(state_dir: str, verb: str, name: str) -> Iterator[Any]:
    for answer in call_daemons(state_dir, verb, name):
        if answer and "error" in answer:
            raise Error(answer["error"])
        yield answer


def _poll(state_dir: str, verb: str, name: str = "") -> Iterator[list[Any]]:
    deadline = time.monotonic() + _RESTART
    while time.monotonic() < deadline:
        if answers := list(filter(None, _ask(state_dir, verb, name))):
            yield answers
            deadline = time.monotonic() + _RESTART
        time.sleep(_POLL)
    raise Error(f"no daemon with --heal has answered for {_RESTART:g}s")


def _show(line: str) -> None:
    print(one_line(line), flush=True)
