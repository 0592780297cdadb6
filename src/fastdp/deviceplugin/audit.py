"""Checks that the kubelet still has a resource's devices, although our stream is open.

A kubelet gives a name to whichever plugin registered it last, and tells the earlier one nothing.
If we send a list just after a rival has registered, the kubelet has our IDs but calls the rival.
That shows only once the rival serves a pod, or exits.
"""

import errno
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import NamedTuple

from fastdp.allocations.state import NodeState
from fastdp.health.notices import Notice
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.podresources import digest
from fastdp.kubelet.sockets import try_connect

log = logging.getLogger(__name__)

_UNVERIFIED = "another plugin came and went, and may have had this name"
_NOTICE_LASTS = 3600.0
# The most seconds between two registrations, while a rival has the name and after it has gone.
_CONTESTED, _ABANDONED = 60.0, 4.0


class _Tally(NamedTuple):
    holders: set[str]
    grants: int


class Audit:
    def __init__(
        self, name: str, endpoint: Endpoint, healthy: Callable[[], Iterable[str]], state: NodeState
    ) -> None:
        self._name, self._endpoint, self._healthy, self._state = name, endpoint, healthy, state
        self._mismatch: tuple[object, float] | None = None  # What differed, and since when.
        self._unverified = False  # Another plugin went while there was no telling what that did.
        self._alone: _Tally | None = None  # As it was before another plugin came.

    def check(self, allocatable: Mapping[str, int] | None, patience: float) -> float | None:
        """Takes digests of the kubelet's healthy IDs. Returns the seconds until it wants more.

        A difference must last for `patience` seconds, since our list may be on its way.
        """
        if not self._endpoint.should_have_devices:
            self._mismatch, self._unverified, self._alone = None, False, None
            return None
        ours, gone = digest(self._healthy()), {*filter(_is_dead, self._endpoint.strangers.copy())}
        self._endpoint.strangers.difference_update(gone)
        self._unverified |= bool(gone) and not (ours and allocatable is not None)
        if self._unverified and ours:
            self._unverified = False
            log.info("%s: %s; registering again, in case", self._name, _UNVERIFIED)
            self._endpoint.doubt(_UNVERIFIED, _ABANDONED)
        # An earlier name that is served only for its holders is left to whoever wants it.
        is_wanted = self._name in self._state.snapshot().placement.plugins
        if is_wanted and self._was_bypassed():
            self._doubt("the kubelet gives out our IDs through another plugin", _CONTESTED)
        theirs = ours if allocatable is None else allocatable.get(self._name, 0)
        if theirs == ours or (theirs and not is_wanted):
            self._mismatch = None
            return None
        seen = ours, theirs, self._endpoint.link.times
        if not self._mismatch or self._mismatch[0] != seen:
            self._mismatch = seen, monotonic()
        if monotonic() - self._mismatch[1] < patience:
            return patience / 2
        if theirs:
            self._doubt("the kubelet has another plugin's devices under this name", _CONTESTED)
        else:
            self._doubt("the kubelet has dropped our devices, as when a rival exits", _ABANDONED)
        return 1.0

    def _was_bypassed(self) -> bool:
        """A rival with our own IDs shows only in holders that we did not serve."""
        # A grant that no record shows yet would later look like a holder that we did not serve.
        grants, gate = self._state.counters.read()[self._name, "allocation"], self._state.gate
        is_settled, snapshot = not gate.has_granted(self._name), self._state.snapshot()
        held = (each for each in snapshot.every_allocation() if each.terms.plugin == self._name)
        now = _Tally({each.holder.key for each in held if each.is_recorded}, grants)
        if not (self._alone and self._endpoint.strangers) and is_settled:
            self._alone = now
        before = self._alone or now
        return len(now.holders - before.holders) > now.grants - before.grants

    def _doubt(self, reason: str, longest_wait: float) -> None:
        notice = Notice("RegistrationLost", f"{self._name}: {reason}; registering again")
        self._state.notices.post(self._name, [notice], _NOTICE_LASTS)
        self._endpoint.doubt(reason, longest_wait)


def _is_dead(socket: str) -> bool:
    return not os.path.exists(socket) or try_connect(socket) == errno.ECONNREFUSED
