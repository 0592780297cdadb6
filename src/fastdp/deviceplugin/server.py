"""Serves one resource to the kubelet: wires its service, registration and socket."""

import logging
import time
from collections.abc import Callable

from fastdp.allocations.state import NodeState
from fastdp.api.registration_pb2 import PluginInfo
from fastdp.deviceplugin.audit import Audit
from fastdp.deviceplugin.service import VERSION, DevicePlugin
from fastdp.host.watch import Watcher
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.link import Link
from fastdp.kubelet.registration import AwaitWatcher, CallKubelet, Registration
from fastdp.model import Error
from fastdp.runtime.supervisor import Supervisor
from fastdp.settings import KubeletConfig

log = logging.getLogger(__name__)

_LAST_LIST = 0.5  # Seconds for the empty list to leave, or the node would keep its capacity.


class ResourceServer:
    def __init__(
        self,
        name: str,
        state: NodeState,
        kubelet: KubeletConfig,
        supervisor: Supervisor,
        on_stranger: Callable[[], object],
    ) -> None:
        self._name, self._state, self._supervisor = name, state, supervisor
        self._is_open = self._has_waited = False
        watcher = Watcher(group="kubelet")
        link, plugins, registry = Link(watcher.wake), kubelet.device_plugin_path, kubelet.registry
        registration: Registration
        if kubelet.registration == "watcher":
            flag = f"--kubelet-dir {kubelet.root}"
            info = PluginInfo(type="DevicePlugin", name=name, supported_versions=[VERSION])
            registration = AwaitWatcher(registry, info, link, [plugins])
        else:
            flag = f"--device-plugin-path {plugins}"
            registration = CallKubelet(plugins, name, VERSION, [registry])
        plugin = DevicePlugin(name, state, link)
        try:
            self.endpoint = Endpoint(
                name,
                plugin.handlers,
                state,
                registration=registration,
                link=link,
                watcher=watcher,
                on_stranger=on_stranger,
                obstacle=self._obstacle,
            )
        except Error as error:
            raise Error(f"{flag}: {error}") from None
        self.audit = Audit(name, self.endpoint, plugin.healthy_ids, state)

    def open(self) -> None:
        """A resource that is on demand stays closed until it has something to list."""
        if self._is_open:
            return
        snapshot = self._state.snapshot()
        is_empty = not (snapshot.lists.get(self._name) or snapshot.placement.of_plugin(self._name))
        resources = snapshot.placement.plugins.get(self._name, ())
        if not (is_empty and any(each.on_demand for each in resources)):
            self._is_open = True
            self._supervisor.start(self._name, self.endpoint, self.endpoint.begin_stopping)
        elif not self._has_waited:
            self._has_waited = True
            log.info("%s: no device yet; it is registered once it has one", self._name)

    def close(self) -> None:
        age = max(0, time.monotonic() - self._state.snapshot().caused_at)
        time.sleep(max(0, _LAST_LIST - age) * self.endpoint.is_serving)
        self._supervisor.stop(self.endpoint)

    def is_listening(self) -> bool:
        return self.endpoint.is_listening

    def is_needed(self) -> bool:
        return False

    def unready(self) -> str | None:
        """The other instance stops only once this one is ready, so waiting for it must count."""
        return None if self._obstacle() else self.endpoint.unready()

    def _obstacle(self) -> str | None:
        is_waiting = self._state.snapshot().waits_for_peer(self._name)
        return "another instance offers its devices on other terms" if is_waiting else None
