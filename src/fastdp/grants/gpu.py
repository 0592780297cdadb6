"""Hands out GPUs: directly, or through CDI; with by-path links and AMD's control node."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from fastdp import model
from fastdp.config import Config, Host
from fastdp.grants.cdi import CdiSpec
from fastdp.inventory import Inventory
from fastdp.model import Device, Grant, Mount, Node
from fastdp.sources.gpus import Gpu
from fastdp.sources.roster import is_lost


class GpuGranter:
    def __init__(self, resource: str, inventory: Inventory, config: Config) -> None:
        self._inventory, self._host = inventory, config.host
        self._cdi = config.cdi and CdiSpec(resource, config.cdi)
        self._links = None
        if config.bypath == "links":
            from fastdp.grants.bypath import LinkFolders

            self._links = LinkFolders(resource, config.state_dir)
        self._writing = threading.Lock()

    @property
    def has_files(self) -> bool:
        return bool(self._cdi or self._links)

    def sync(self) -> None:
        """Makes the files that earlier replies name true to the inventory."""
        with self._writing:
            gpus = self._present()
            if self._cdi:
                self._cdi.sync(gpus)
            if self._links:
                self._links.sync(gpus)

    def __call__(self, devices: Sequence[Device]) -> Grant:
        gpus, host = _gpus(devices), self._host
        grant = model.grant(devices)
        if self.has_files:
            grant = self._with_files(gpus, grant)
        if any(gpu.card.driver == "amdgpu" for gpu in gpus) and os.path.exists(f"{host.dev}/kfd"):
            grant = grant._replace(nodes=(*grant.nodes, Node(host.said("/dev/kfd"))))
        return grant

    def _present(self) -> list[Gpu]:
        """A lost card's render node may be another's by now."""
        devices, faults = self._inventory.snapshot
        return [gpu for gpu in _gpus(devices) if not is_lost(faults.get(gpu.name, ()))]

    def _with_files(self, gpus: Sequence[Gpu], grant: Grant) -> Grant:
        with self._writing:
            if self._cdi and self._cdi.sync(self._present()):
                grant = self._cdi.grant(gpus, grant)
            cards = [gpu for gpu in gpus if not gpu.card.is_npu]
            if self._links and cards and (folder := self._links.folder(cards)):
                mount = Mount(folder, self._host.said("/dev/dri/by-path"))
                grant = grant._replace(mounts=(*grant.mounts, mount))
        return grant


def _gpus(devices: Sequence[Device]) -> list[Gpu]:
    return [device for device in devices if isinstance(device, Gpu)]


def monitoring_grant(gpus: Sequence[Gpu], host: Host) -> Grant:
    """Every card's nodes, and its management engine's. Intel's pod cannot see /dev/mei*."""
    engines = [
        Node(host.said(f"/dev/{engine.name}"))
        for gpu in gpus
        for engine in sorted(Path(host.sys + gpu.card.devpath).glob("*.mei-*/mei/mei*"))
    ]
    return Grant((*model.grant(gpus).nodes, *engines), (), {})
