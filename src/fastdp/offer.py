"""One resource on offer to the kubelet, and the way to offer it as a device plugin."""

import logging
import threading
from abc import ABC, abstractmethod

from fastdp.api.registration_pb2 import PluginInfo
from fastdp.config import KubeletConfig, Resource
from fastdp.deviceplugin.service import VERSION, DevicePlugin
from fastdp.inventory import Inventory, Snapshot
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.registration import AwaitWatcher, CallKubelet, Registration
from fastdp.model import Error, Granter, Share
from fastdp.supervisor import Supervisor
from fastdp.tally import Tally

log = logging.getLogger(__name__)


class Offer(ABC):
    """Nothing is visible outside until `open`."""

    def __init__(self, name: str) -> None:
        self.name, self.inventory, self.tally = name, Inventory(), Tally()

    @property
    @abstractmethod
    def listening(self) -> bool: ...

    @abstractmethod
    def unready(self) -> str | None:
        """Why pods cannot have it yet."""

    @abstractmethod
    def configure(self, resource: Resource, grant: Granter) -> None: ...

    @abstractmethod
    def open(self, *, on_demand: bool = False) -> None:
        """May be called again. On demand, it may wait until there is a device."""

    @abstractmethod
    def close(self) -> None: ...

    def shares(self) -> list[Share] | None:
        """What claims hold, if it is offered through DRA."""
        return None


class PluginOffer(Offer):
    def __init__(self, name: str, kubelet: KubeletConfig, supervisor: Supervisor) -> None:
        super().__init__(name)
        self.service = DevicePlugin(name, self.inventory, self.tally)
        self._supervisor = supervisor
        self._opened = threading.Lock()
        link, plugins, registry = self.service.link, kubelet.device_plugin_path, kubelet.registry
        registration: Registration
        if kubelet.registration == "watcher":
            flag, elsewhere = f"--kubelet-dir {kubelet.root}", plugins
            info = PluginInfo(type="DevicePlugin", name=name, supported_versions=[VERSION])
            registration = AwaitWatcher(registry, info, link)
        else:
            flag, elsewhere = f"--device-plugin-path {plugins}", registry
            registration = CallKubelet(plugins, name, VERSION)
        try:
            self._endpoint = Endpoint(name, [self.service.handler], registration, link, [elsewhere])
        except Error as error:
            raise Error(f"{flag}: {error}") from None
        self._endpoint.on_registered = lambda: self.tally.count("registration")

    @property
    def listening(self) -> bool:
        return self.service.link.listening

    def unready(self) -> str | None:
        return self._endpoint.unready()

    def configure(self, resource: Resource, grant: Granter) -> None:
        self.service.policy, self.service.grant = resource.policy, grant

    def open(self, *, on_demand: bool = False) -> None:
        self.inventory.unsubscribe(self._open_if_stocked)
        if on_demand and not self.inventory.snapshot.devices:
            log.info("%s: no device yet; it is registered once it has one", self.name)
            self.inventory.subscribe(self._open_if_stocked)
            self._open_if_stocked(self.inventory.snapshot)
        elif self._opened.acquire(blocking=False):
            self._supervisor.start(self.name, self._endpoint)

    def close(self) -> None:
        self._supervisor.stop(self._endpoint)

    def _open_if_stocked(self, snapshot: Snapshot) -> None:
        if snapshot.devices:
            self.open()
