"""What the running daemon answers to the commands. It is imported at the first of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fastdp.daemon import listing
from fastdp.daemon.core import Core
from fastdp.health import clearing
from fastdp.health.cordons import Cordons
from fastdp.inventory.capabilities import HoldsDriver
from fastdp.inventory.lookup import look_up
from fastdp.inventory.placement import reached_by
from fastdp.inventory.terms import pods_of
from fastdp.model import Error, explain
from fastdp.observe.control import Answer, Reached
from fastdp.observe.view import Record, View

if TYPE_CHECKING:
    from fastdp.heal.desk import Desk


class Answers:
    def __init__(self, core: Core, view: View, desk: "Desk | None") -> None:
        self._core, self._view, self._desk = core, view, desk
        self.verbs: dict[str, Callable[[str], object]] = {
            "look_up": self._look_up,
            "reach": self._reach,
            "clear": self._clear,
            "uncordon": self._uncordon,
            "status": self._status,
            "pause": lambda _: self._with_drivers(lambda kind: kind.pause()),
            "resume": lambda _: self._with_drivers(lambda kind: kind.resume()),
            "healing": lambda _: desk and desk.report(),
            "look_again": lambda _: desk.look_again() if desk else None,
            "drain": lambda name: desk and desk.drain(name),
            "repair": self._repair,
            "list": lambda _: listing.describe(core.config, core.snapshot(), knows_health=True),
        }

    def _look_up(self, name: str) -> Record:
        matches = look_up(self._core.snapshot().placement.entries, name)
        return Answer(matches, "cordon" in self._core.config.health.disabled)._asdict()

    def _reach(self, name: str) -> list[Reached]:
        """The devices on offer that a cordon of this name applies to, as they are now."""
        self._core.health.read_cordons()
        snapshot, found = self._core.refreshed(), []
        for item in snapshot.placement.items:
            if name in reached_by(item.unit, item.resource):
                pods = list(map(str, pods_of(snapshot.allocations.get(item.unit.key, ()))))
                is_known = snapshot.knows_pods or item.terms.is_dra
                why = explain(snapshot.faults_of(item))
                found.append(
                    Reached(str(item.unit), item.resource.name, why, pods if is_known else None)
                )
        return found

    def _clear(self, name: str) -> list[clearing.Cleared]:
        core = self._core
        try:
            pardoned = self._desk.clear(name) if self._desk else []
        except (Error, OSError) as error:
            return [clearing.Cleared(name, "", str(error))]
        if any(each.remaining for each in pardoned):
            return pardoned
        forgotten = clearing.forget(core.snapshot(), core.roster, core.reconciler.unlist, name)
        return pardoned + (forgotten or clearing.clear(core.snapshot, core.health.table, name))

    def _uncordon(self, name: str) -> list[str]:
        """Removes the cordon files of that very device, and returns their names."""
        cordons = Cordons(self._core.config.state_dir)
        matches = look_up(self._core.snapshot().placement.entries, name)
        removed = [each for each in matches or [name] if cordons.remove(each)]
        self._core.health.read_cordons()
        return removed

    def _repair(self, name: str) -> Record | None:
        try:
            is_on = "repair" in self._core.config.heal.means
            return self._desk.repair(name) if self._desk and is_on else None
        except (Error, OSError) as error:
            return {"error": str(error)}

    def _with_drivers(self, act: Callable[[HoldsDriver], bool]) -> Record:
        kinds = (each for each in self._core.kinds.loaded.values() if isinstance(each, HoldsDriver))
        try:
            return {"done": any(list(map(act, kinds)))}
        except Error as error:
            return {"error": str(error)}

    def _status(self, _: str) -> Record:
        self._core.refreshed()
        state = self._view.state()
        return state | self._view.uses_of(state["devices"])
