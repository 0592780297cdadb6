"""Resets NVIDIA GPUs with the driver's own nvidia-smi, since NVML has no call for that."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from fastdp.inventory.unit import Unit
from fastdp.kinds.nvidia.records import Card
from fastdp.kinds.nvidia.roots import PROGRAM_FOLDERS, Root
from fastdp.model import Error

_AMPERE = (8, 0)


class Resetter:
    def __init__(
        self, root: Root, let_go: Callable[[Sequence[str]], AbstractContextManager[None]]
    ) -> None:
        self._root, self._let_go = root, let_go

    def group(self, unit: Unit, units: Sequence[Unit]) -> list[Card]:
        """The GPUs to reset together. Before Ampere, that is all that NVLinks lead to."""
        self._program()  # Its absence should make the repair wait, and not fail.
        others = {each.detail.gpu.address: each.detail.card for each in units}
        group: list[Card] = [others.pop(unit.detail.gpu.address)]
        for card in group:
            if not all(each.place for each in card.slices):
                raise Error(f"a reset would destroy the MIG slices of {card.gpu.node}")
            if (card.gpu.capability or _AMPERE) < _AMPERE:
                group += [others.pop(peer) for peer in set(card.gpu.nvlinks) & others.keys()]
        return group

    def settings(self, group: Sequence[Card]) -> dict[str, str]:
        uuids = [card.gpu.uuid for card in group]
        query = "--query-gpu=persistence_mode", "--format=csv,noheader"
        persistent = [uuid for uuid in uuids if "Enabled" in self._run("-i", uuid, *query)]
        return {"gpus": ",".join(uuids), "persistent": ",".join(persistent)}

    def reset(self, settings: Mapping[str, str], cure: str) -> None:
        with self._let_go(settings["gpus"].split(",")):
            self._set_persistence(settings, "0")  # It keeps the GPU open.
            self._run("-i", settings["gpus"], "-r", *["bus"] * (cure == "bus-reset"))

    def restore(self, settings: Mapping[str, str]) -> None:
        self._set_persistence(settings, "1")

    def _set_persistence(self, settings: Mapping[str, str], mode: str) -> None:
        for uuid in filter(None, settings["persistent"].split(",")):
            self._run("-i", uuid, "-pm", mode)

    def _program(self) -> str:
        for folder in PROGRAM_FOLDERS:
            if found := self._root.resolve(f"{folder}/nvidia-smi"):
                return found
        raise Error(f"there is no nvidia-smi below {self._root.on_node or '/'}")

    def _run(self, *arguments: str) -> str:
        # Only under the driver's root does it find its library, and the persistence daemon.
        chroot = ["/usr/sbin/chroot", self._root.local] if self._root.local else []
        done = subprocess.run(
            [*chroot, self._program(), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if done.returncode:
            said = " ".join(done.stdout.split())[:300] or f"status {done.returncode}"
            raise Error(f"nvidia-smi {' '.join(arguments)}: {said}")
        return done.stdout
