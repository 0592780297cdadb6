"""Makes each claim's slices, and destroys them once the claim's record has gone."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from fastdp.allocations.cdi import NewNode
from fastdp.allocations.claimstore import is_prepared
from fastdp.host.locks import locked
from fastdp.kinds.nvidia import roots
from fastdp.kinds.nvidia.mig import cuts
from fastdp.kinds.nvidia.mig.marks import Marks
from fastdp.kinds.nvidia.records import Card
from fastdp.model import Error
from fastdp.nvml.client import TIMEOUT, Nvml
from fastdp.nvml.records import Failure, Instance, Layout
from fastdp.settings import Config

log = logging.getLogger(__name__)

_CHANGE_TIMEOUT = 3 * TIMEOUT  # A change of mode can take seconds.


class _Seen(NamedTuple):
    layout: Layout
    ours: dict[str, tuple[str, Instance]]  # Each slice's claim and instance, by its key.
    stuck: dict[str, str]  # Why each one whose claim has ended is still there.


class Slicer:
    """Thread-safe. Its methods raise Failure or OSError, and the last two also Error."""

    def __init__(self, config: Config, *, may_change: bool) -> None:
        self._host, self._state_dir, self._may_change = config.host, config.state_dir, may_change
        self._marks = Marks(config.state_dir, config.host)
        self._seen: dict[str, _Seen] = {}  # By the GPU's UUID, like `_whole_for`.
        self._whole_for: dict[str, str] = {}
        self.changes = 0  # How many slices it has made, and GPUs it has made whole.
        self._minors: dict[str, dict[str, int]] = {}  # By the GPU's node. They never change.

    def survey(self, nvml: Nvml, card: Card, *, offers: bool) -> Card:
        """Tells our slices from those of others. If it `offers` more, it adds those too."""
        if reason := _objection(card):
            return card._replace(why_whole=reason * offers)
        with locked(self._marks.folder) if self._may_change else contextlib.nullcontext():
            layout, marked, stuck = self._tidy(nvml, card)
        ours = {key: instance for key, (_, instance) in marked.items()}
        known = cuts.options(card.gpu, layout)
        left = {instance.id for key in stuck if (instance := known[key].instance_in(layout))}
        slices = tuple(each for each in card.slices if each.gpu_instance not in left)
        card = cuts.with_ours(card._replace(gpu=card.gpu._replace(slices=slices)), layout, ours)
        card = card._replace(warnings=(*card.warnings, *stuck.values()))
        if offers and not known:
            return card._replace(why_whole="NVML shows no MIG profile, or fastdp is not privileged")
        return cuts.with_cuts(card, layout, ours) if offers else card

    def tidy(self, nvml: Nvml, card: Card) -> bool:
        """Returns whether there was anything to undo. Only then does it ask NVML."""
        claims = [each.claim for each in self._marks.of(card.gpu)]
        is_idle = not claims and self._marks.mode(card.gpu).exists()
        if not is_idle and all(is_prepared(self._state_dir, each) for each in claims):
            return False
        with locked(self._marks.folder):
            self._tidy(nvml, card)
        return True

    def make(self, nvml: Nvml | None, card: Card, key: str, claim: str | None) -> list[NewNode]:
        """Returns the slice's own nodes. With no `claim`, it only finds one that is there."""
        seen = self._seen.get(card.gpu.uuid)
        if not (seen and key in seen.ours and seen.ours[key][0] == claim):
            with locked(self._marks.folder):
                seen = self._tidy(nvml, card)
                if claim and key not in seen.ours:
                    seen = self._make(nvml, card, key, claim, seen)
        if key not in seen.ours:
            raise Error("the slice does not exist, and admin access makes none")
        if claim not in (None, seen.ours[key][0]):
            raise Error(f"the slice was made for the claim {seen.ours[key][0]}")
        return list(self._nodes(seen.layout.node, seen.ours[key][1]))

    def make_whole(self, nvml: Nvml | None, card: Card, claim: str) -> None:
        uuid = card.gpu.uuid
        if self._whole_for.get(uuid) == claim and not self._seen[uuid].layout.is_enabled:
            return
        with locked(self._marks.folder):
            seen = self._tidy(nvml, card)
            if seen.layout.instances:
                raise Error(next(iter(seen.stuck.values()), "it has MIG slices"))
            if seen.layout.is_enabled:
                self._seen[uuid] = seen._replace(layout=_call(nvml, card, "switch", False))
                self.changes += 1
        self._whole_for[uuid] = claim

    def _make(self, nvml: Nvml | None, card: Card, key: str, claim: str, seen: _Seen) -> _Seen:
        if not (option := cuts.options(card.gpu, seen.layout).get(key)):
            raise Error("its GPU has no such slice")
        if any(set(option.place) & set(each.place) for each in seen.layout.instances):
            raise Error(next(iter(seen.stuck.values()), "another MIG slice is in its place"))
        if not seen.layout.is_enabled:  # This comes before the mark, since it may rebind the GPU.
            self._marks.mode(card.gpu).touch()
            _call(nvml, card, "switch", True)
        mark = self._marks.add(card.gpu, key, claim)
        layout = _call(nvml, card, "make", option.profile.id, option.place.start)
        if not (made := option.instance_in(layout)):
            raise Error("the slice was destroyed as soon as it was made")
        self._marks.complete(mark, made.uuid)
        self.changes += 1
        log.debug("made %s", key)
        seen = _Seen(layout, {**seen.ours, key: (claim, made)}, seen.stuck)
        self._seen[card.gpu.uuid] = seen
        return seen

    def _tidy(self, nvml: Nvml | None, card: Card) -> _Seen:
        """Undoes each slice of ours that is half made or whose claim has ended, then the mode."""
        gpu, layout, ours, stuck = card.gpu, _call(nvml, card, "look"), {}, {}
        known = cuts.options(gpu, layout)
        for mark in self._marks.of(gpu):
            made = known[mark.key].instance_in(layout) if mark.key in known else None
            made = made if made and self._marks.covers(mark, gpu, made) else None
            if (
                made
                and made.compute_instance is not None
                and is_prepared(self._state_dir, mark.claim)
            ):
                ours[mark.key] = mark.claim, made
            elif self._may_change:
                try:
                    layout = _call(nvml, card, "destroy", made.id) if made else layout
                    self._marks.remove(mark)
                except Failure as failure:
                    name = mark.key.removeprefix(cuts.prefix(gpu))
                    stuck[mark.key] = f"its unused slice {name} cannot be destroyed: {failure}"
        if self._may_change and not (ours or stuck) and self._marks.mode(gpu).exists():
            with contextlib.suppress(Failure):  # The next look tries again.
                layout = layout if layout.instances else _call(nvml, card, "switch", False)
                self._marks.mode(gpu).unlink()
        self._seen[gpu.uuid] = seen = _Seen(layout, ours, stuck)
        return seen

    def _nodes(self, gpu_node: str, instance: Instance) -> Iterator[NewNode]:
        """The driver makes no node for a new slice, but says which numbers grant it."""
        if not (minors := self._minors.get(gpu_node)):
            minors = self._minors[gpu_node] = roots.capability_minors(self._host, gpu_node)
        with open(roots.node_file(self._host, "/proc/devices")) as file:
            major = re.search(r"^ *(\d+) nvidia-caps$", file.read(), re.MULTILINE)
        for name in f"gi{instance.id}", f"gi{instance.id}/ci{instance.compute_instance}":
            if not (major and name in minors):
                raise Error("/proc/devices and mig-minors do not name the slice's nodes")
            path = self._host.reported_path(f"/dev/nvidia-caps/nvidia-cap{minors[name]}")
            yield NewNode(path, int(major[1]), minors[name])


def _objection(card: Card) -> str:
    gpu = card.gpu
    if gpu.mig_enabled is None:
        return "it has no MIG"
    if gpu.is_virtual:
        return "it is a vGPU, whose host decides the slices"
    if gpu.slices is None:
        return "fastdp is not privileged"
    if not (gpu.mig_enabled or gpu.switches_freely):
        return f"turning MIG on takes a reset: run `nvidia-smi -i {gpu.uuid} -mig 1`"
    return ""


def _call(nvml: Nvml | None, card: Card, method: str, *arguments: int) -> Layout:
    if not nvml:
        raise Failure("NVML is not running")
    reply = nvml.call("mig", (card.gpu.uuid, method, arguments))
    layout: Layout = reply.answer(TIMEOUT if method == "look" else _CHANGE_TIMEOUT)
    return layout
