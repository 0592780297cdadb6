"""The daemon's side: says which control daemons are wanted, and sees how they are."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from fastdp.allocations.claims import Claim
from fastdp.allocations.prepared import PreparedClaims
from fastdp.allocations.shares import Status
from fastdp.host.locks import locked
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Allocation, Terms
from fastdp.inventory.verdicts import Finding
from fastdp.kinds.nvidia.mps import clients
from fastdp.kinds.nvidia.mps.board import Board, Daemon, Running
from fastdp.kinds.nvidia.mps.clients import Client
from fastdp.kinds.nvidia.options import Options
from fastdp.model import Error
from fastdp.nvml.client import Nvml
from fastdp.nvml.records import Failure
from fastdp.settings import Config

_UNTENDED = "its MPS control daemon is down, since `fastdp mps` does not run on this node"
_PATIENCE, _POLL = 20.0, 0.02  # Seconds. Without a persistence daemon, NVML is slow to start.

_Sizes = Mapping[str, int | None]
_Joined = Iterator[tuple[tuple[str, str], Client]]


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
        self._clients: dict[tuple[str, str], Client] = {}  # By claim or setup, and GPU.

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
            self._clients = joined | {(d.pipe, d.gpus[0]): Client(d) for d in wanted}
        if (running := self._look()) is None:
            self._restore_modes(wanted)
            gpus = *(item.unit.key for item in items), *(u for each in wanted for u in each.gpus)
            problems = dict.fromkeys(gpus, _UNTENDED)
        else:
            troubled = (each for each in running.values() if each.problem)
            problems = {uuid: each.problem for each in troubled for uuid in each.daemon.gpus}
        # Holders keep their IDs, or a kubelet that restarts meanwhile would fail their pods.
        return {uuid: Finding(reason, loses_work=False) for uuid, reason in problems.items()}

    def clients(self, claim: Claim) -> dict[int, Client]:
        """By the index of each of its devices that goes through MPS. Raises Error."""
        with locked(self.board.wanted_in):
            found = self._of(claim, self.board.wanted(), _vram(self._snapshot()))
            self._clients = self._clients | dict(_by_gpu(claim, found))
        return found

    def before_start(self, terms: Terms) -> None:
        """A holder on earlier terms that we have no record of may have any daemon."""
        if terms.setup or terms.key not in self._snapshot().withheld:
            self.wait_for(terms.key, terms.setup)

    def wait_for(self, uuid: str, pipe: str) -> None:
        """Until the GPU has only the daemon with that folder or, with none, has no daemon."""
        deadline = time.monotonic() + _PATIENCE
        with locked(self.board.wanted_in):
            pipes = [each.pipe for each in self.board.wanted() if uuid in each.gpus]
        if pipes != [pipe] * bool(pipe) or not self.board.is_tended():
            self.keep()
        while (running := self._look()) is not None:
            its = [each for each in running.values() if uuid in each.daemon.gpus]
            if [(each.daemon.pipe, each.is_ready) for each in its] == [(pipe, True)] * bool(pipe):
                return
            wanted = self.board.wanted()
            for each in (each for each in its if each.daemon in wanted):
                if each.problem or each.daemon.pipe != pipe:
                    raise Error(each.problem or "it is shared through MPS on other terms")
            if time.monotonic() > deadline:
                late = "its MPS control daemon takes too long to start or stop"
                raise Error(next((each.problem for each in its if each.problem), late))
            time.sleep(_POLL)
        if pipe:
            raise Error(_UNTENDED)

    def enforcement(self, held: Allocation) -> Status:
        share, uuid = held.holder.share, held.terms.key
        if not (client := self._clients.get((share.uid if share else held.terms.setup, uuid))):
            return Status()
        if client.daemon not in self._ready:
            return Status(notes=("its MPS control daemon is down",))
        return Status(("mps",), (client.limits(uuid),))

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
            yield from _by_gpu(claim, self._of(claim, wanted, vram))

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
        """For a `fastdp mps` that was killed, and may never be back."""
        for each in self.board.running().values():
            if each.modes and each.daemon not in wanted and (nvml := self._nvml()):
                with contextlib.suppress(Failure):
                    for uuid, mode in each.modes.items():
                        nvml.call("compute_mode", uuid, mode).answer()
                    self.board.post(Running(each.daemon))


def _by_gpu(claim: Claim, found: Mapping[int, Client]) -> _Joined:
    return (((claim.uid, uuid), each) for each in found.values() for uuid in each.daemon.gpus)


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
