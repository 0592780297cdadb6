"""Offers one resource as a device plugin: wires its service, registration and socket."""

import logging
import threading
from collections.abc import Set

from fastdp.allocations.edits import Editor
from fastdp.allocations.offer import Offer
from fastdp.api.registration_pb2 import PluginInfo
from fastdp.deviceplugin.service import VERSION, DevicePlugin
from fastdp.health.counters import Counters
from fastdp.host.watch import Watcher
from fastdp.inventory.inventory import Inventory, Snapshot
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.link import Link
from fastdp.kubelet.registration import AwaitWatcher, CallKubelet, Registration
from fastdp.model import Error
from fastdp.runtime.supervisor import Supervisor
from fastdp.settings import KubeletConfig

log = logging.getLogger(__name__)


class PluginOffer(Offer):
    def __init__(
        self,
        inventory: Inventory,
        editor: Editor,
        counters: Counters,
        kubelet: KubeletConfig,
        supervisor: Supervisor,
    ) -> None:
        super().__init__(inventory, editor, counters)
        self._supervisor, self._opened = supervisor, threading.Lock()
        watcher = Watcher(group="kubelet")
        self._link = Link(watcher.wake)
        plugins, registry = kubelet.device_plugin_path, kubelet.registry
        self._plugins = plugins
        registration: Registration
        if kubelet.registration == "watcher":
            flag = f"--kubelet-dir {kubelet.root}"
            info = PluginInfo(type="DevicePlugin", name=self.name, supported_versions=[VERSION])
            registration = AwaitWatcher(registry, info, self._link, [plugins])
        else:
            flag = f"--device-plugin-path {plugins}"
            registration = CallKubelet(plugins, self.name, VERSION, [registry])
        try:
            self._endpoint = Endpoint(
                self.name,
                DevicePlugin(inventory, editor, counters, self._link),
                registration=registration,
                link=self._link,
                watcher=watcher,
                on_registered=lambda: counters.count("registration"),
            )
        except Error as error:
            raise Error(f"{flag}: {error}") from None

    @property
    def listening(self) -> bool:
        return self._link.listening

    def unready(self) -> str | None:
        return self._endpoint.unready()

    def defers(self) -> bool:
        return self._endpoint.defers()

    def open(self) -> None:
        snapshot = self.inventory.snapshot
        self.inventory.unsubscribe(self._open_if_not_empty)
        if snapshot.resource.on_demand and not snapshot.items:
            log.info("%s: no device yet; it is registered once it has one", self.name)
            self.inventory.subscribe(self._open_if_not_empty)
            self._open_if_not_empty(self.inventory.snapshot)
        elif self._opened.acquire(blocking=False):
            self._supervisor.start(self.name, self._endpoint, self._endpoint.begin_stopping)

    def close(self) -> None:
        self._supervisor.stop(self._endpoint)

    def mounted(self) -> Set[str]:
        from fastdp.kubelet.checkpoint import replayed_mounts

        return replayed_mounts(self._plugins)

    def _open_if_not_empty(self, snapshot: Snapshot) -> None:
        if snapshot.items:
            self.open()
