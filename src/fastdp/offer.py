"""One resource on offer to the kubelet: its inventory, its service and its endpoint."""

import logging
import threading

from fastdp.api.registration_pb2 import PluginInfo
from fastdp.config import KubeletConfig
from fastdp.deviceplugin.service import VERSION, DevicePlugin
from fastdp.inventory import Inventory, Snapshot
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.registration import AwaitWatcher, CallKubelet, Registration
from fastdp.model import Error
from fastdp.supervisor import Supervisor
from fastdp.tally import Tally

log = logging.getLogger(__name__)


class Offer:
    """Nothing is visible outside until `open`."""

    def __init__(self, name: str, kubelet: KubeletConfig, supervisor: Supervisor) -> None:
        self.inventory = Inventory()
        self.tally = Tally()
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

    def open(self) -> None:
        if self._opened.acquire(blocking=False):
            self._supervisor.start(self.service.name, self._endpoint)

    def open_on_demand(self) -> None:
        """Opens it once it has a device."""

        def check(snapshot: Snapshot) -> None:
            if snapshot.devices:
                self.inventory.unsubscribe(check)
                self.open()

        if not self.inventory.snapshot.devices:
            log.info("%s: no device yet; it is registered once it has one", self.service.name)
        self.inventory.subscribe(check)
        check(self.inventory.snapshot)

    def close(self) -> None:
        self._supervisor.stop(self._endpoint)
