"""The prepared claims of every DRA driver on the node, whichever instance prepared them."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastdp.allocations.reading import Claims
from fastdp.host import files

if TYPE_CHECKING:
    from fastdp.allocations.claims import Claim
    from fastdp.allocations.claimstore import Store


class PreparedClaims:
    def __init__(self, state_dir: str, on_change: Callable[[Claims], object]) -> None:
        self._state_dir, self._on_change = state_dir, on_change
        self._stores: dict[str, Store] = {}
        self._last = Claims()
        self._lock = threading.Lock()  # An older reading must not replace a newer one.

    def store(self, driver: str) -> "Store":
        from fastdp.allocations.claimstore import Store

        return self._stores.setdefault(driver, Store(self._state_dir, driver))

    def refresh(self) -> Claims:
        with self._lock:
            try:
                claims, problem = self.every()
                holders = [each for driver, claim in claims for each in claim.holders(driver)]
            except OSError as error:
                holders, problem = list(self._last.holders), str(error)
            if (latest := Claims(holders, problem)) != self._last:
                self._last = latest
                self._on_change(latest)
            return latest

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
