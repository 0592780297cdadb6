"""Keeps two programs that publish under one driver's name from fighting in a tight loop."""

from collections.abc import Sequence
from time import monotonic

from fastdp.cluster.api import Json
from fastdp.health.notices import Notice, Notices
from fastdp.runtime.periodic import RetryLater

_FREE_ROUNDS = 5  # An update, or an operator's edit, changes the slices a few times too.
_LONGEST_WAIT, _TRUCE = 60.0, 120.0  # Seconds.


class Rivalry:
    """For the publisher's thread."""

    def __init__(self, driver: str, notices: Notices) -> None:
        self._driver, self._notices = driver, notices
        self._known: dict[str, Json] = {}  # Each slice's spec as we last saw or wrote it, by name.
        self._rounds, self._found_at = 0, -_TRUCE

    def note(self, written: Json) -> None:
        self._known[written["metadata"]["name"]] = written["spec"]

    def check(self, found: Sequence[Json]) -> None:
        """Raises RetryLater if another program keeps writing them. The kubelet only deletes."""
        known, self._known = self._known, {each["metadata"]["name"]: each["spec"] for each in found}
        if all(known.get(name) == spec for name, spec in self._known.items()):
            return
        self._rounds = self._rounds + 1 if monotonic() < self._found_at + _TRUCE else 1
        self._found_at = monotonic()
        if self._rounds > _FREE_ROUNDS:
            message = f"another program writes the ResourceSlices of {self._driver} on this node"
            self._notices.post(self, [Notice("SlicesContested", message)], _TRUCE)
            raise RetryLater(
                message, min(2.0 ** min(self._rounds - _FREE_ROUNDS, 10), _LONGEST_WAIT)
            )
