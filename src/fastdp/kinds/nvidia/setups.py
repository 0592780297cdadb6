"""Sets GPUs up for their holders, with MIG or MPS. Neither is imported until it is needed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fastdp.allocations.setup import NotYet, SetsUp
from fastdp.allocations.shares import Status, part_of
from fastdp.inventory.terms import Allocation, Terms
from fastdp.kinds.nvidia.tracker import Tracker
from fastdp.model import ContainerEdits, Error
from fastdp.nvml.records import Failure

if TYPE_CHECKING:
    from fastdp.allocations.claims import Claim


class Setups(SetsUp):
    _tracker: Tracker | None

    def needs_setup(self, claim: "Claim") -> bool:
        return _uses_mps(claim) or any(map(_is_cut, _ours(claim).values()))

    def set_up(self, claim: "Claim") -> dict[int, ContainerEdits]:
        if not (self._tracker and (ours := _ours(claim))):
            return {}
        edits = dict[int, ContainerEdits]()
        keeper = self._tracker.keeper(is_needed=_uses_mps(claim))
        with _about("MPS"):
            joined = keeper.clients(claim) if keeper else {}
        for index, terms in ours.items():
            client, is_admin = joined.get(index), claim.devices[index].admin
            with _about(terms.device):
                # A GPU leaves MPS before it is cut, and is whole before it joins.
                if keeper and not (client or is_admin):
                    keeper.check_gone(_gpu(terms))
                if _is_cut(terms):
                    edits |= self._cut(self._tracker, index, terms, None if is_admin else claim.uid)
                if keeper and client:
                    keeper.check_ready(terms.key, client.daemon.pipe)
                    edits[index] = client.edits()
        return edits

    def tear_down(self) -> None:
        """Each look at the driver makes up for a failure here."""
        if not (tracker := self._tracker) or not tracker.has_driver:
            return
        slicer, nvml = tracker.driver.slicer(), tracker.driver.session.current
        for card in tracker.last.cards:
            with contextlib.suppress(Failure, OSError):
                if slicer and nvml and slicer.tidy(nvml, card):
                    tracker.look_soon()
        with contextlib.suppress(OSError):
            if keeper := tracker.keeper():
                keeper.keep()

    def before_start(self, held: Sequence[Allocation]) -> None:
        is_needed = any(each.terms.setup for each in held)
        if self._tracker and (keeper := self._tracker.keeper(is_needed=is_needed)):
            for terms in (each.terms for each in held):
                with _about(terms.device):
                    keeper.before_start(terms)

    def enforcement(self, held: Sequence[Allocation]) -> Status:
        if held[0].terms.key.startswith("MIG-"):  # Nothing divides a slice among its shares.
            return Status(("mig",)) if round(part_of(held), 6) >= 1 else Status()
        keeper = self._tracker and self._tracker.keeper()
        return keeper.enforcement(held[0]) if keeper else Status()

    def _cut(
        self, tracker: Tracker, index: int, terms: Terms, claim: str | None
    ) -> dict[int, ContainerEdits]:
        card = next((each for each in tracker.last.cards if each.gpu.uuid == _gpu(terms)), None)
        if not (card and (slicer := tracker.driver.slicer(is_needed=True))):
            raise Error("NVML does not show its GPU")
        nvml, before = tracker.driver.session.current, slicer.changes
        try:
            if terms.key != card.gpu.uuid:
                return {index: ContainerEdits(slicer.make(nvml, card, terms.key, claim))}
            if claim:
                slicer.make_whole(nvml, card, claim)
            return {}
        finally:
            if slicer.changes != before:
                tracker.look_soon()


@contextlib.contextmanager
def _about(what: str) -> Iterator[None]:
    try:
        yield
    except (Error, Failure, OSError) as error:
        sort = NotYet if isinstance(error, NotYet) else Error
        raise sort(f"cannot set up {what}: {error}") from None


def _ours(claim: "Claim") -> dict[int, Terms]:
    terms = (each.terms for each in claim.devices)
    return {at: each for at, each in enumerate(terms) if each and each.kind == "nvidia"}


def _uses_mps(claim: "Claim") -> bool:
    return any(each.mps or (each.terms and each.terms.setup) for each in claim.devices)


def _is_cut(terms: Terms) -> bool:
    """Only on demand are a GPU's pieces its memory slices."""
    return any(part.piece.isdigit() for part in terms.parts)


def _gpu(terms: Terms) -> str:
    """The key of a slice made on demand has its GPU's UUID."""
    return f"GPU{terms.key[3:40]}" if _is_cut(terms) else terms.key
