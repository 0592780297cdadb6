"""`fastdp cordon` and `fastdp uncordon`.

Scripts read the names from stdout, so what the daemon made of them goes to stderr.
"""

import contextlib
import errno
import sys
from collections.abc import Iterable

from fastdp.daemon.survey import survey
from fastdp.health.cordons import MAX_REASON_BYTES, Cordons
from fastdp.host import pci
from fastdp.inventory.lookup import Matches, look_up
from fastdp.model import Error
from fastdp.observe.control import Reached, ask_daemons, call_daemons
from fastdp.parsing import values
from fastdp.runtime.text import one_line
from fastdp.settings import Config


def cordon(config: Config, device: str, reason: str, *, drains: bool = False) -> list[str]:
    """Returns the names under which it has stored cordons."""
    cordons, reason = Cordons(config.state_dir), one_line(" ".join(reason.split()))
    if len(reason.encode()) >= MAX_REASON_BYTES:
        raise Error(f"--reason: longer than the limit of {MAX_REASON_BYTES - 1} bytes")
    matches = _find(device, config, cordons)
    if ask_daemons(config.state_dir, device.strip()).ignores_cordons:
        raise Error(f"the daemon that has {device!r} runs with --disable-checks cordon")
    gpus = {name for name in matches if "/" not in name}
    # A GPU's cordon reaches its nodes too.
    names = [name for name, by in matches.items() if name in gpus or gpus.isdisjoint(by)]
    for name in names:
        try:
            if not cordons.add(name, reason, drains=drains) and reason:
                _tell("fastdp: warning: the reason is not saved, since the disk is full")
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise Error(f"the name {name[:80]}... is too long: name one of its nodes") from None
            raise Error(f"--state-dir {config.state_dir}: {error.strerror}") from None
        print(one_line(f"cordoned {name}"))
    reached = _reached(config, matches)
    out = [each for each in reached or () if each.faults]
    for device, resource, _, pods in out:
        held = (
            "its holders are unknown" if pods is None else f"held by {', '.join(pods) or 'no pod'}"
        )
        _tell(f"{device} is out of service in {resource}; {held}")
    if not out:
        why = "no daemon offers it" if reached is not None else "no running daemon answers"
        _tell(f"fastdp: warning: no device left service, since {why}")
    return names


def uncordon(config: Config, device: str) -> None:
    cordons = Cordons(config.state_dir)
    matches = _find(device, config, cordons)
    removed = [name for name in matches if cordons.remove(name)]
    remaining = cordons.read().keys() & {each for names in matches.values() for each in names}
    lines = [f"uncordoned {name}" for name in removed] or [
        f"{next(iter(matches))} was not cordoned"
    ]
    lines += [f"a cordon on {name} still applies" for name in sorted(remaining)]
    print(*map(one_line, lines), sep="\n")
    for device, resource, faults, _ in _reached(config, matches) or ():
        if faults:
            _tell(f"{device} stays out of service: {faults}")
        elif removed:
            _tell(f"{device} is back in service in {resource}")


def _tell(line: str) -> None:
    sys.stdout.flush()
    print(one_line(line), file=sys.stderr)


def _reached(config: Config, names: Iterable[str]) -> list[Reached] | None:
    """None if no daemon answers."""
    answers = [each for name in names for each in call_daemons(config.state_dir, "reach", name)]
    reached = {(each[0], each[1]): Reached(*each) for answer in answers for each in answer}
    return list(reached.values()) if answers else None


def _find(device: str, config: Config, cordons: Cordons) -> Matches:
    name = device.strip()
    try:
        entries = survey(config).placement.entries
    except Error:  # A broken config must not stand in the way. The daemon knows its last good one.
        bare = config._replace(resources=(), file=None, nvidia=config.nvidia._replace(file=None))
        entries = survey(bare).placement.entries
    matches = look_up(entries, name) | ask_daemons(config.state_dir, name).matches
    with contextlib.suppress(Error):
        name = values.address(name)
        matches |= look_up(entries, name)
        # A GPU whose driver is unbound has no card.
        if any(gpu.address == name for gpu in pci.gpus(config.host.sys)):
            matches.setdefault(name, [])
    if name in cordons.read():  # A device that has been unplugged has only its cordon.
        matches.setdefault(name, [])
    if not matches:
        units = [entry.unit for entry in entries]
        known = ", ".join(map(str, units[:16])) or "no GPU"
        others = sorted(cordons.read().keys() - {unit.address or unit.name for unit in units})
        also = f", and cordons on {', '.join(others[:16])}" if others else ""
        raise Error(
            f"no GPU {device!r}, nor any other device of that name; this node has {known}{also}"
        )
    return matches
