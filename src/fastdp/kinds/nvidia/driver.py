"""Takes one look at NVIDIA's driver: its GPUs, their health, and how containers can get them."""

import contextlib
import itertools
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from fastdp.host.files import list_folder, read_attribute, version
from fastdp.inventory.verdicts import Finding, Readings
from fastdp.kinds.nvidia import files, health, reply, roots
from fastdp.kinds.nvidia.access import Provider, Spec
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.records import MARKS, PAUSED, Access, Card, Look
from fastdp.kinds.nvidia.roots import Bindings, Root
from fastdp.kinds.nvidia.session import Session
from fastdp.nvml.client import Nvml, OnXid
from fastdp.nvml.records import LIBRARY, Failure, Gpu
from fastdp.runtime.logs import WarnOnce
from fastdp.settings import Config

if TYPE_CHECKING:
    from fastdp.kinds.nvidia.mig.slicer import Slicer

log = logging.getLogger(__name__)

_MAX_FREEZE = 120.0  # Seconds. After that, nobody can vouch for the GPUs that are not read.
# NVML says little of these, so NVIDIA's plugin gives each a fixed ID.
_WSL = Card(Gpu("all", 0, "dxg", "NVIDIA GPU under WSL"))
_TEGRA = Card(Gpu("tegra", 0, "tegra", "NVIDIA Tegra"))


class Driver:
    """One thread at a time calls `look`."""

    def __init__(
        self,
        config: Config,
        spec: Spec | None,
        on_xid: OnXid = lambda *_: None,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        """Without a `spec`, it changes nothing on the node."""
        self.session = Session(on_xid, on_change)
        self._host, self._checks = config.host, config.health
        self._config, self._may_change = config, bool(spec)
        self._provider = Provider(config, spec)
        self._slicer: Slicer | None = None
        self._has_looked = False
        self._found_under: str | None = None  # The setting by which we have seen its files.
        self._last, self._frozen_until, self._looking = Look(), 0.0, threading.Lock()
        self._numbers: dict[str | None, int] = {}  # By address. No entry is ever changed.
        self._warnings = defaultdict[object, WarnOnce](partial(WarnOnce, log))

    def look(self, options: Options) -> Look:
        """A GPU that does not answer keeps its last record, for as long as it is bound."""
        with self._looking:
            is_frozen = monotonic() < self._frozen_until
            return (
                self._last._replace(readings={}, recovery={}) if is_frozen else self._look(options)
            )

    def slicer(self, *, is_needed: bool = False) -> "Slicer | None":
        """Once it has been needed, it stays. Any thread may ask."""
        if is_needed and not self._slicer:
            from fastdp.kinds.nvidia.mig.slicer import Slicer

            self._slicer = self._slicer or Slicer(self._config, may_change=self._may_change)
        return self._slicer

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile looks find nothing new, so closing NVML takes no GPU out of service."""
        with self._looking:
            self._frozen_until = monotonic() + _MAX_FREEZE
        try:
            yield
        finally:
            self._frozen_until = 0

    def _look(self, options: Options) -> Look:
        last, look = self._last, self._last._replace(readings={}, recovery={})
        try:
            has_marks = not self._has_looked and list_folder(f"{self._config.state_dir}/{MARKS}")
            self.slicer(is_needed=bool(has_marks) or options.mig_strategy == "dynamic")
            self._has_looked = True
            root, bound = roots.driver_root(self._host, options), roots.bindings(self._host)
            look = self._platform(options, root, bound) or self._ask(options, root, bound)
            if options.device_discovery_strategy == "auto" and any(map(_is_tegra, look.cards)):
                look = self._fixed(_TEGRA)
            # While the driver is in flux, the GPUs' own faults say so.
            access = last.access._replace(lacks={})
            if not (look.problem and look.cards and look.cards == last.cards):
                found = self._provider.provide(look.cards, root, options, works=not look.problem)
                access = access if look.cards and self._has_gone(root, options) else found
            self._warnings["files"].clear()
        except OSError as error:  # This says nothing about the GPUs.
            self._warnings["files"].warn(problem := f"cannot look at NVIDIA's driver: {error}")
            if not last.cards:
                return Look(problem=problem)
            known = {card.gpu.uuid for card in last.cards}  # The spec has no others.
            look = look._replace(cards=tuple(c for c in look.cards if c.gpu.uuid in known))
            access = last.access
        cards = tuple(_without_cdi(card, options, access) for card in look.cards)
        self._last = look._replace(cards=cards, access=access)
        return self._last

    def _has_gone(self, root: Root, options: Options) -> bool:
        return self._found_under == options.nvidia_driver_root and not root.library()

    def _platform(self, options: Options, root: Root, bound: Bindings) -> Look | None:
        strategy = options.device_discovery_strategy
        if strategy == "tegra" or (strategy == "auto" and not bound and roots.is_tegra(self._host)):
            return self._fixed(_TEGRA)
        has_dxg = not bound and os.path.exists(f"{self._host.dev}/dxg")
        return self._fixed(_WSL) if has_dxg and files.wsl_stores(root) else None

    def _fixed(self, card: Card) -> Look:
        paused = Finding(PAUSED, loses_work=False) if self.session.is_paused else None
        return Look((card,), readings={card.gpu.uuid: {"nvml": paused}})

    def _ask(self, options: Options, root: Root, bound: Bindings) -> Look:
        file = (found := root.library()) and root.local + found
        try:
            if file:
                self._found_under = options.nvidia_driver_root
            elif self._has_gone(root, options):
                self.session.close()
                raise Failure(f"{LIBRARY} has gone from {roots.searched(options)}")
            # Our own loader knows best, unless the library is in another tree.
            library = file if file and root.local else LIBRARY
            nvml = self.session.get(library, file and version(file), bound)
            look = self._read_all(nvml, bound, options.mig_strategy == "dynamic")
        except Failure as failure:
            look = Look(problem=str(failure))
            if not file and str(failure).startswith("cannot load"):
                hint = "" if root.is_visible else ", as far as this pod can see without --host-root"
                where = f"it is not below {roots.searched(options)}{hint}"
                look = Look(problem=f"cannot load {LIBRARY}: {where}; see --nvidia-driver-root")
        unread = Finding(look.problem or "NVML cannot reach it", loses_work=False)
        readings, cards = dict(look.readings), {card.gpu.uuid: card for card in look.cards}
        for card in self._last.cards:
            gpu, is_bound = card.gpu, card.binding == bound.get(card.gpu.address or "", ())
            failed = readings.get(str(gpu.index_now)) or (look.problem and {"nvml": unread})
            if gpu.uuid not in cards and is_bound and failed:
                cards[gpu.uuid], readings[gpu.uuid] = card, failed
        answered = {card.gpu.uuid for card in look.cards}
        self.session.retire(answered, cards.keys() - answered)
        ordered = sorted(cards.values(), key=lambda card: card.gpu.index_now)
        return look._replace(cards=tuple(ordered), readings=readings)

    def _read_all(self, nvml: Nvml, bound: Bindings, is_dynamic: bool) -> Look:
        """The reading of a GPU that did not answer is under its index."""
        counting = nvml.call("count")
        try:
            replies = [nvml.call("read", index) for index in range(counting.answer())]
        except Failure as failure:
            if counting.done() and not nvml.end:  # The driver has gone from under it.
                self.session.close()
            raise Failure(f"cannot use NVML: {failure}") from None
        cards, readings, recovery = [], dict[str, Readings](), {}
        for index, answering in enumerate(replies):
            try:
                gpu, state, deafness = answering.answer()
                card = self._card(gpu, bound)._replace(warnings=health.warnings(gpu, state))
                if self._slicer:
                    card = self._slicer.survey(nvml, card, offers=is_dynamic)
            except Failure as failure:
                self._warnings[index].warn(f"NVML cannot read the GPU of index {index}: {failure}")
                readings[str(index)] = {"nvml": health.unreachable(failure)}
                continue
            self._warnings[index].clear()
            if deafness:
                self._warnings[gpu.uuid].warn(
                    f"cannot hear the XIDs of {gpu.uuid}: {deafness}; its other checks still apply"
                )
            cards.append(card)
            readings[gpu.uuid] = health.readings(gpu, state, self._checks)
            if state.recovery is not None:
                recovery[gpu.uuid] = state.recovery
        return Look(tuple(cards), readings=readings, recovery=recovery)

    def _card(self, gpu: Gpu, bound: Bindings) -> Card:
        sys = self._host.sys
        device = os.path.realpath(f"{sys}/bus/pci/devices/{gpu.address}")
        numa_node, pci_class = (
            read_attribute(f"{device}/{name}", 16).strip() for name in ("numa_node", "class")
        )
        drm = (name for name in list_folder(f"{device}/drm") if name.startswith(("card", "render")))
        return Card(
            gpu,
            number=self._number(gpu),
            devpath=device.removeprefix(os.path.realpath(sys)),
            binding=bound.get(gpu.address or "", ()),
            numa_node=int(numa_node) if numa_node.isdigit() else None,
            pci_class=int(pci_class, 16) >> 8 if pci_class else None,
            drm_nodes=tuple(f"dri/{name}" for name in drm),
            capabilities=dict(self._capabilities(gpu)),
        )

    def _number(self, gpu: Gpu) -> int:
        """NVML renumbers after an unbind, which must not move a held GPU to another resource."""
        if gpu.address not in self._numbers:
            free = (n for n in itertools.count(gpu.index_now) if n not in self._numbers.values())
            self._numbers[gpu.address] = next(free)
        return self._numbers[gpu.address]

    def _capabilities(self, gpu: Gpu) -> Iterable[tuple[str, tuple[str, ...]]]:
        """The nodes that grant each slice."""
        if not gpu.slices:
            return
        minors = roots.capability_minors(self._host, gpu.node)
        for each in gpu.slices:
            names = f"gi{each.gpu_instance}", f"gi{each.gpu_instance}/ci{each.compute_instance}"
            yield (
                each.uuid,
                tuple(f"nvidia-caps/nvidia-cap{minors[n]}" for n in names if n in minors),
            )


def _without_cdi(card: Card, options: Options, access: Access) -> Card:
    """NVIDIA's runtime knows a slice only by a UUID, which one made on demand does not keep."""
    if not card.cuts or (access.has_spec and reply.uses_cdi(options, access)):
        return card
    return card._replace(cuts={}, why_whole="it needs fastdp's own CDI spec: see --host-root")


def _is_tegra(card: Card) -> bool:
    return "(nvgpu)" in card.gpu.product or "NVIDIA Thor" in card.gpu.product
