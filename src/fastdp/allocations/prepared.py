"""The prepared claims of every DRA driver on the node, whichever instance prepared them."""

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastdp.allocations.reading import Claims
from fastdp.host import files
from fastdp.inventory.terms import Holder
from fastdp.model import Error

if TYPE_CHECKING:
    from fastdp.allocations.claims import Claim
    from fastdp.allocations.claimstore import Store


class PreparedClaims:
    def __init__(self, state_dir: str, on_change: Callable[[Claims], object]) -> None:
        self._state_dir, self._on_change = state_dir, on_change
        self._stores: dict[str, Store] = {}
        self._last = Claims()
        self._known: dict[tuple[str, str], tuple[Claim, list[Holder]]] = {}  # By driver and UID.
        self._lock = threading.Lock()  # An older reading must not replace a newer one.

    def store(self, driver: str) -> "Store":
        from fastdp.allocations.claimstore import Store

        return self._stores.setdefault(driver, Store(self._state_dir, driver))

    def refresh(self) -> Claims:
        with self._lock:
            try:
                claims, problem = self.every()
            except OSError as error:
                return self._publish(str(error))
            known, self._known = self._known, {}
            for driver, claim in claims:
                old = known.get(key := (driver, claim.uid))
                self._known[key] = (
                    old if old and old[0] is claim else (claim, claim.holders(driver))
                )
            return self._publish(problem)

    def refresh_one(self, driver: str, uid: str) -> None:
        """After a change to that record alone, by a caller that still has the store's lock."""
        with self._lock, contextlib.suppress(Error):
            if claim := self.store(driver).get(uid):
                self._known[driver, uid] = claim, claim.holders(driver)
            else:
                self._known.pop((driver, uid), None)
            if not self._publish(self._last.problem).problem:
                return
        self.refresh()  # The problem may have been with that record.

    def _publish(self, problem: str | None) -> Claims:
        latest = Claims([each for _, holders in self._known.values() for each in holders], problem)
        if latest != self._last:
            self._last = latest
            self._on_change(latest)
        return latest

    def last_read(self, driver: str) -> list["Claim"]:
        with self._lock:
            return [claim for (its, _), (claim, _) in self._known.items() if its == driver]

    def every(self) -> tuple[list[tuple[str, "Claim"]], str | None]:
        """Each claim with its driver, and why one is missing or as last read. Raises OSError."""
        found, problem = [], None
        for driver in self._drivers():
            claims, failure = self.store(driver).claims()
            found += [(driver, claim) for claim in claims]
            problem = str(failure) if failure else problem
        return found, problem

    def mounts(self) -> set[str]:
        """What their containers may have mounted. Raises Error if that is not known."""
        return {path for driver in self._drivers() for path in self.store(driver).mounts()}

    def _drivers(self) -> list[str]:
        return files.list_folder(f"{self._state_dir}/claims") if self._state_dir else []
