"""Tells the operator of what is not served, and of settings that have no effect."""

import logging
from collections.abc import Callable, Iterable, Iterator

from fastdp.daemon.unserved import unserved
from fastdp.health.notices import Notice, Notices
from fastdp.health.roster import Roster
from fastdp.inventory.expected import shortfalls
from fastdp.inventory.missing import missing_devices
from fastdp.inventory.placement import Placement
from fastdp.inventory.snapshot import Snapshot
from fastdp.runtime.periodic import Periodic
from fastdp.settings import Config

log = logging.getLogger(__name__)

_SETTLE = 0.25  # Seconds for a device's other nodes to follow its first.
_PERIOD = 300.0  # A driver that is bound to something else brings no change of units.


class Advisor:
    def __init__(
        self, config: Config, snapshot: Callable[[], Snapshot], notices: Notices, roster: Roster
    ) -> None:
        self._config, self._snapshot, self._notices = config, snapshot, notices
        self._roster = roster
        self._logged: set[tuple[int, str]] = set()
        self._seen: object = None
        self.worker = Periodic("explain what is not served", self._advise, _PERIOD, _SETTLE)
        roster.subscribe(self.worker.wake)

    def note(self, snapshot: Snapshot) -> None:
        cordons = snapshot.causes.get("cordon"), snapshot.causes.get("annotation")
        seen = snapshot.placement, cordons, snapshot.reservations.keys(), shortfalls(snapshot)
        if seen != self._seen:
            self._seen = seen
            self.worker.wake()

    def _advise(self) -> None:
        config, snapshot = self._config, self._snapshot()
        if snapshot.placement.pending:
            return
        lines = {(logging.INFO, str(each)) for each in missing_devices(snapshot.placement)}
        if config.state_dir:  # Otherwise it is a library user's plugin, which has no flags.
            lines |= {(logging.WARNING, str(each)) for each in unserved(snapshot, config.host)}
        for level, line in sorted(lines - self._logged):
            log.log(level, "%s", line)
        self._logged = lines
        cordons = snapshot.causes.get("cordon", {}).keys() - snapshot.placement.reach.keys()
        cordons -= {
            name for gpu in self._roster.missing(snapshot) for name in (gpu.key, gpu.address)
        }
        texts = [
            *warnings(config, snapshot.placement),
            *(f"the cordon file for {name} matches no device" for name in sorted(cordons)),
        ]
        latent = (e.unit for e in snapshot.placement.by_key.values() if e.unit.is_latent)
        named = snapshot.causes.get("cordon", {})
        texts += (f"{u} is cordoned, and so is not made" for u in latent if u.name in named)
        is_drained = any(fault.drains for each in snapshot.faults.values() for fault in each)
        if is_drained and "evict" not in config.heal.means:
            texts.append("a drain only cordons its device, since fastdp lacks --heal evict")
        ailing = [
            Notice("DeviceNeedsAttention", f"{unit} stays in service, but {text}")
            for unit, kind, *_ in snapshot.placement.entries
            for text in kind.warnings(unit)
        ]
        lacking = (Notice("TooFewGpus", str(each)) for each in shortfalls(snapshot))
        self._notices.post(self, [*(Notice("CheckSettings", t) for t in texts), *ailing, *lacking])


def warnings(config: Config, placement: Placement) -> list[str]:
    """What the flags and files say in vain, on any node or on this one."""
    written = (text for resource in placement.resources for text in resource.warnings)
    here = *_unmatched(config, placement), *_unused_shares_flag(config, placement)
    return list(dict.fromkeys([*config.warnings, *written, *here]))


def _unused_shares_flag(config: Config, placement: Placement) -> Iterator[str]:
    resources, flag = placement.resources.items(), "--shared-dev-num"
    origins = {each.shares_origin for each, kind in resources if "shares" in kind.options}
    if config.file and resources and config.defaults.shares > 1 and flag not in origins:
        yield f"{flag} has no effect: each resource here sets its own `shares`, or cannot have any"


def _unmatched(config: Config, placement: Placement) -> Iterator[str]:
    """A node with no such hardware is no sign of a mistake."""
    hardware = [(kind, units) for kind, units in placement.found if kind.is_hardware and units]
    known = {name for kind, units in hardware for unit in units for name in kind.names(unit)}
    lists: dict[str, Iterable[str | int]] = {
        "--allow-ids": config.defaults.allow_ids or (),
        "--deny-ids": config.defaults.deny_ids,
    }
    lists |= {
        f"the `exclude` of {resource.name}": kind.excluded(resource)
        for resource, kind in placement.resources.items()
    }
    for setting, names in lists.items() if hardware else ():
        for name in sorted(f"0x{n:04x}" if isinstance(n, int) else n for n in {*names} - known):
            yield f"{name} in {setting} matches no device on this node"
