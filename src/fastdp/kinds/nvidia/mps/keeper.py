"""The daemon's side: says which control daemons are wanted, and sees how they are."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from fastdp.allocations.claims import Claim
from fastdp.allocations.prepared import PreparedClaims
from fastdp.allocations.setup import NotYet
from fastdp.allocations.shares import Status
from fastdp.host.locks import locked
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Allocation, Terms
from fastdp.inventory.verdicts import Finding
from fastdp.kinds.nvidia.mps import clients
from fastdp.kinds.nvidia.mps.board import Board, Daemon, Running
from fastdp.kinds.nvidia.mps.clients import Client
from fastdp.kinds.nvidia.mps.modes import restore
from fastdp.kinds.nvidia.options import Options
from fastdp.model import Error
from fastdp.nvml.client import Nvml
from fastdp.settings import Config

_UNTENDED = (
    "its MPS control daemon is down, since `fastdp mps` does not run on this node "
    "(in the chart, mps.enabled)"
)

_Sizes = Mapping[str, int | None]
_Joined = Iterator[tuple[str, Client]]


class Keeper:
    """Thread-safe. Its methods may raise OSError."""

    def __init__(
        self,
        config: Config,
        snapshot: Callable[[], Snapshot],
        options: Callable[[], Options],
        nvml: Callable[[], Nvml | None],
    ) -> None:
        self._snapshot, self._options, self._nvml = snapshot, options, nvml
        self.board, self._grace = Board(config.state_dir, config.host), 2 * config.check_period
        self._claims = PreparedClaims(config.state_dir, lambda _: None)
        self._ready: set[Daemon] = set()  # This and the next are as of the last look.
        self._clients: dict[str, Client] = {}  # By a claim's UID/INDEX, or else by setup.

    def keep(self) -> dict[str, Finding]:
        """Brings the wanted daemons up to date. Returns the fault of each GPU that has one."""
        snapshot, board, root = self._snapshot(), self.board, self._options().nvidia_driver_root
        items = [i for i in snapshot.placement.items if i.terms.setup and i.terms.kind == "nvidia"]
        items = [item for item in items if item.unit.key not in snapshot.withheld]
        with locked(board.wanted_in):
            claims, failure = self._claims.every()
            wanted, vram = board.wanted(), _vram(snapshot)
            joined = dict(each for _, claim in claims for each in self._joined(claim, wanted, vram))
            needed = {each.daemon for each in joined.values()}
            needed.update(_daemon(item) for item in items if _needs_daemon(item, snapshot))
            for daemon in wanted.keys() - needed:
                if not (failure or self._may_be_in_use(daemon, snapshot)):
                    board.want(daemon, None)
            for daemon in needed:
                board.want(daemon, root)
            wanted = board.wanted()
            self._clients = joined | {each.pipe: Client(each) for each in wanted}
        if (running := self._look()) is None:
            self._restore_modes(wanted)
            gpus = *(item.unit.key for item in items), *(u for each in wanted for u in each.gpus)
            problems = dict.fromkeys(gpus, _UNTENDED)
        else:
            problems = {
                uuid: each.problem
                for daemon, each in running.items()
                for uuid in (daemon.gpus if daemon in wanted else each.modes)
                if each.problem
            }
        # Holders keep their IDs, or a kubelet that restarts meanwhile would fail their pods.
        return {uuid: Finding(reason, loses_work=False) for uuid, reason in problems.items()}

    def clients(self, claim: Claim) -> dict[int, Client]:
        """By the index of each of its devices that goes through MPS. Raises Error."""
        with locked(self.board.wanted_in):
            found = self._of(claim, self.board.wanted(), _vram(self._snapshot()))
            self._clients = self._clients | dict(_by_device(claim, found))
        return found

    def before_start(self, terms: Terms) -> None:
        """A holder on earlier terms that we have no record of may have any daemon."""
        if terms.setup:
            self.check_ready(terms.key, terms.setup)
        elif terms.key not in self._snapshot().withheld:
            self.check_gone(terms.key)

    def check_ready(self, uuid: str, pipe: str) -> None:
        """Raises Error or NotYet unless the GPU has the daemon with that folder."""
        if pipe not in self._pipes(uuid):
            self.keep()
        if (running := self._look()) is None:
            raise Error(_UNTENDED)
        if self._pipes(uuid) != [pipe]:
            raise Error("it is shared through MPS on other terms")
        state = next((each for daemon, each in running.items() if daemon.pipe == pipe), None)
        if state and state.problem:
            raise Error(state.problem)
        if not (state and state.is_ready):
            raise NotYet("its MPS control daemon has not started yet")

    def check_gone(self, uuid: str) -> None:
        """Raises Error or NotYet unless the GPU has no daemon, and has its compute mode back."""
        if self._pipes(uuid) or not self.board.is_tended():
            self.keep()
        if self._pipes(uuid):
            raise Error("it is shared through MPS on other terms")
        for state in (each for each in (self._look() or {}).values() if uuid in each.modes):
            raise NotYet(state.problem or "its MPS control daemon has not stopped yet")

    def enforcement(self, held: Allocation) -> Status:
        if not (client := self._client(held)):
            return Status()
        own, every = set(held.holder.containers), self._snapshot().every_allocation()
        others = (self._client(each) for each in every if own.intersection(each.holder.containers))
        if any(each and each.daemon != client.daemon for each in others):
            return Status(notes=("it has several MPS daemons, and can reach only one",))
        if client.daemon not in self._ready:
            return Status(notes=("its MPS control daemon is down",))
        return Status(("mps",), (client.limits(held.terms.key),))

    def _client(self, held: Allocation) -> Client | None:
        key = held.holder.key.partition("/")[2] if held.holder.share else held.terms.setup
        return self._clients.get(key)

    def _pipes(self, uuid: str) -> list[str]:
        """The lock lets a `keep` that has yet to see the caller's claim finish first."""
        with locked(self.board.wanted_in):
            return [each.pipe for each in self.board.wanted() if uuid in each.gpus]

    def _look(self) -> dict[Daemon, Running] | None:
        """None if nobody tends the daemons."""
        running = self.board.running() if self.board.is_tended() else None
        self._ready = {daemon for daemon, each in (running or {}).items() if each.is_ready}
        return running

    def _of(self, claim: Claim, wanted: Collection[Daemon], vram: _Sizes) -> dict[int, Client]:
        """A daemon that runs stays in its folder, even if the setting has changed."""
        roots = {uuid: daemon.root for daemon in wanted for uuid in daemon.gpus}
        return clients.of_claim(claim, vram, lambda uuid: roots.get(uuid, self._options().mps_root))

    def _joined(self, claim: Claim, wanted: Collection[Daemon], vram: _Sizes) -> _Joined:
        with contextlib.suppress(Error):  # Prepare is about to refuse it.
            yield from _by_device(claim, self._of(claim, wanted, vram))

    def _may_be_in_use(self, daemon: Daemon, snapshot: Snapshot) -> bool:
        """By pods on earlier terms, or by another fastdp that we have yet to hear of."""
        age = time.time() - os.path.getmtime(self.board.path(self.board.wanted_in, daemon))
        reserved = {
            terms.key for terms, each in snapshot.reservations.items() if each.until < math.inf
        }

        def is_held(uuid: str) -> bool:
            if isinstance(snapshot.placement.by_key.get(uuid), Item):
                return uuid in snapshot.withheld
            return uuid in snapshot.allocations or uuid in reserved or age < self._grace

        is_unknown = "nvidia" in snapshot.placement.pending | snapshot.failed
        return is_unknown or not snapshot.causes or any(map(is_held, daemon.gpus))

    def _restore_modes(self, wanted: Collection[Daemon]) -> None:
        """For a `fastdp mps` that has gone, and may never be back."""
        for each in self.board.running().values():
            if each.daemon in wanted or not (nvml := self._nvml()):
                continue
            if left := restore(nvml, each.modes):
                self.board.post(each._replace(modes=left))
            else:
                self.board.forget(each.daemon)


def _by_device(claim: Claim, found: Mapping[int, Client]) -> _Joined:
    return ((f"{claim.uid}/{index}", each) for index, each in found.items())


def _needs_daemon(item: Item, snapshot: Snapshot) -> bool:
    """A free GPU that has failed does without, since MPS would be in the way of its reset."""
    is_sound = all(fault.check == "mps" for fault in snapshot.faults_of(item))
    return not item.terms.is_dra and (is_sound or item.unit.key in snapshot.allocations)


def _daemon(item: Item) -> Daemon:
    member, source = item.unit.detail, item.resource.source
    return clients.of_replicas(member.gpu, len(item.ids), source.options.mps_root).daemon


def _vram(snapshot: Snapshot) -> _Sizes:
    entries = (each for each in snapshot.placement.entries if each.kind.name == "nvidia")
    sizes = {each.unit.key: each.unit.detail.memory for each in entries}
    return sizes | {
        i.unit.key: i.resource.memory for i in snapshot.placement.items if i.resource.memory
    }
