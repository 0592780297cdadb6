"""A stand-in for the kubelet's device manager, by default with the habits of Kubernetes 1.34."""

import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import grpc

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import registration_pb2, rpc
from fastdp.model import StrPath
from fastdp.testing.client import Allocation, Client, DeviceList, Refused
from fastdp.testing.dra import DRA_VERSIONS, DraDriver, choose_version, highest_number
from fastdp.testing.pluginwatcher import PluginWatcher


class Kubelet:
    """Accepts plugins in both ways, over real sockets. As a context manager it starts and stops.

    Like the real one, it deletes the sockets in `device_plugin_path` when it starts, keeps the
    last client registered for a resource, and drops that client when any stream for it ends.

    Pass its `root` to a plugin as --kubelet-dir, and `device_plugin_path` as --device-plugin-path.
    The plugin may call Register, or put a socket in plugins_registry.
    """

    def __init__(
        self,
        root: StrPath | None = None,
        *,
        dra_versions: Sequence[str] | None = DRA_VERSIONS,
        per_socket: bool = False,
        seamless_upgrade: bool = True,
    ) -> None:
        """With no `root`, it makes a directory short enough for socket paths.

        `dra_versions` are those that it knows. None is the older rule: versions are numbers, and
        only a higher one replaces a driver of the same name.

        `per_socket` is the rule of kubelets after 1.34: a resource has a client for each socket,
        and stays while any is connected. A path that it still holds is refused, and from then on
        is never freed.

        Without `seamless_upgrade`, as in 1.32, it knows only the last instance of a DRA driver,
        and forgets that one when the socket of any goes.
        """
        self._per_socket, self._seamless_upgrade = per_socket, seamless_upgrade
        self._dra_versions = dra_versions
        self._drivers: dict[str, list[DraDriver]] = {}
        self._temporary = root is None
        self.root = Path(root or tempfile.mkdtemp(prefix="kubelet")).absolute()
        self.device_plugin_path = self.root / "device-plugins"
        self._changed = threading.Condition()
        self._running: tuple[grpc.Server, PluginWatcher] | None = None
        self._connected: set[Client] = set()
        self._clients: dict[str, Client] = {}
        self._endpoints: dict[tuple[str, Path], Client] = {}  # Under the per-socket rule.
        self._refused: set[tuple[str, Path]] = set()
        self._lists: dict[str, list[DeviceList]] = {}
        self._current: dict[str, DeviceList] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._temporary:
            shutil.rmtree(self.root, ignore_errors=True)

    def start(self) -> None:
        if self._running:
            return
        registry = self.root / "plugins_registry"
        for directory in (self.device_plugin_path, registry):
            directory.mkdir(parents=True, exist_ok=True)
        for path in list(self.device_plugin_path.iterdir()):
            if path.is_socket():
                path.unlink(missing_ok=True)
        service = pb.DESCRIPTOR.services_by_name["Registration"]
        server = grpc.server(ThreadPoolExecutor(4), [rpc.handler(service, _Registrar(self))])
        watcher = PluginWatcher(registry, self._admit, self._dismiss)
        self._running = server, watcher
        server.add_insecure_port(rpc.target(self.device_plugin_path / "kubelet.sock"))
        server.start()
        watcher.start()

    def stop(self) -> None:
        """Closes every stream, and leaves a dead kubelet.sock behind."""
        with self._changed:
            running, self._running = self._running, None
            connected, self._connected = self._connected, set()
            drivers, self._drivers = self._drivers, {}
            self._clients.clear()
            self._endpoints.clear()
            self._refused.clear()
            self._current.clear()
        for client in connected:
            client.close()
        for driver in (each for instances in drivers.values() for each in instances):
            driver._close()
        if running:
            server, watcher = running
            watcher.stop()
            server.stop(None).wait()
            path = self.device_plugin_path / "kubelet.sock"
            if path.parent.is_dir() and not path.exists():
                with socket.socket(socket.AF_UNIX) as dead:
                    dead.bind(str(path))

    def restart(self) -> None:
        self.stop()
        self.start()

    def lists(self, resource: str) -> list[DeviceList]:
        """Every list received for the resource, oldest first."""
        with self._changed:
            return list(self._lists.get(resource, ()))

    def wait_for(
        self,
        resource: str,
        condition: Callable[[DeviceList], object] = lambda _: True,
        *,
        timeout: float = 20.0,
    ) -> DeviceList:
        """Waits until the resource is connected and its latest list meets the condition.

        Returns that list, or raises TimeoutError.
        """

        def met() -> DeviceList | None:
            current = self._current.get(resource)
            return current if current and condition(current) else None

        with self._changed:
            if found := self._changed.wait_for(met, timeout):
                return found
            current = self._current.get(resource)
        state = f"its list is {dict(current.health)}" if current else "it is not connected"
        raise TimeoutError(f"gave up on {resource} after {timeout} s: {state}"[:2000])

    def prefer(
        self,
        resource: str,
        size: int,
        *,
        available: Iterable[str] | None = None,
        must_include: Iterable[str] = (),
    ) -> list[str]:
        """Calls GetPreferredAllocation, by default with every healthy ID available."""
        available = self.wait_for(resource).healthy if available is None else available
        return self._client(resource).prefer(size, available, must_include)

    def allocate(self, resource: str, ids: Iterable[str]) -> Allocation:
        """Calls Allocate for one container, then PreStartContainer if the plugin asks for it.

        Raises Refused.
        """
        client, ids = self._client(resource), list(ids)
        allocation = client.allocate(ids)
        if client.pre_start_required:
            self._client(resource).pre_start(ids)
        return allocation

    def drivers(self, name: str) -> list[DraDriver]:
        """The registered instances of a DRA driver, oldest first."""
        with self._changed:
            return list(self._drivers.get(name, ()))

    def wait_for_driver(self, name: str, *, timeout: float = 20.0) -> DraDriver:
        """The newest instance, once there is one."""
        with self._changed:
            if found := self._changed.wait_for(lambda: self._drivers.get(name), timeout):
                return found[-1]
        raise TimeoutError(f"gave up on {name} after {timeout} s: it is not registered")

    def _client(self, resource: str) -> Client:
        if client := self._clients.get(resource):
            return client
        raise Refused(f"{resource} is not connected")

    def _admit(self, info: registration_pb2.PluginInfo, endpoint: Path) -> None:
        if info.type == "DevicePlugin":
            self._connect(info.name, info.supported_versions, endpoint)
        elif info.type == "DRAPlugin":
            self._admit_driver(info.name, info.supported_versions, endpoint)
        else:
            raise ValueError(f"no handler for the plugin type {info.type!r}")

    def _admit_driver(self, name: str, versions: Sequence[str], endpoint: Path) -> None:
        with self._changed:
            instances = self.drivers(name)
            if self._dra_versions is not None:
                version = choose_version(versions, self._dra_versions)
            else:
                version = ".".join(map(str, highest_number(versions)))
                if instances and highest_number([version]) <= highest_number(
                    [instances[0].version]
                ):
                    raise ValueError(f"{name} is registered with version {instances[0].version}")
                instances = []
            if not self._seamless_upgrade:
                instances = []
            if any(each.endpoint == endpoint for each in instances):
                raise ValueError(f"{endpoint} is registered already")
            if self._running:
                self._drivers[name] = [*instances, DraDriver(endpoint, version)]
                self._changed.notify_all()

    def _dismiss(self, info: registration_pb2.PluginInfo, endpoint: Path) -> None:
        if info.type == "DevicePlugin":
            self._drop(info.name, endpoint)
        with self._changed:
            for driver in self.drivers(info.name):
                if driver.endpoint == endpoint or not self._seamless_upgrade:
                    self._drivers[info.name].remove(driver)
                    driver._close()

    def _connect(self, resource: str, versions: Sequence[str], endpoint: Path) -> None:
        choose_version(versions, ["v1beta1"])
        run, client = self._running, Client(endpoint)
        try:
            client.options()
        except Refused as error:
            client.close()
            raise ValueError(f"cannot reach {endpoint}: {error}") from None
        with self._changed:
            if not run or run is not self._running:
                client.close()
                raise ValueError("the kubelet is stopping")
            if self._per_socket:
                key = resource, endpoint
                if self._endpoints.setdefault(key, client) is not client:
                    self._refused.add(key)
                    client.close()
                    raise ValueError(f"device plugin already connected: {endpoint}")
            self._connected.add(client)
            self._clients[resource] = client
        arguments = resource, endpoint, client, run
        threading.Thread(target=self._listen, args=arguments, daemon=True).start()

    def _listen(self, resource: str, endpoint: Path, client: Client, run: object) -> None:
        for received in client.lists():
            with self._changed:
                if run is not self._running:  # A stopped kubelet reads nothing more.
                    break
                self._lists.setdefault(resource, []).append(received)
                if resource in self._clients and client in self._connected:
                    self._current[resource] = received
                    self._changed.notify_all()
            self._checkpoint()
        with self._changed:
            self._connected.discard(client)
            ours = not self._per_socket or self._endpoints.get((resource, endpoint)) is client
            if run is self._running and ours:
                self._drop(resource, endpoint)
        client.close()

    def _checkpoint(self) -> None:
        """Here the real one writes a file, and only then reads on, or sees the stream's end."""

    def _drop(self, resource: str, endpoint: Path) -> None:
        with self._changed:
            if not self._per_socket:
                client = self._clients.get(resource)
            elif (resource, endpoint) not in self._refused:
                client = self._endpoints.pop((resource, endpoint), None)
            else:
                return
            if not client:
                return
            self._connected.discard(client)
            client.close()
            if others := [each for (name, _), each in self._endpoints.items() if name == resource]:
                self._clients[resource] = others[0]  # The real one takes any of them.
            else:
                self._disconnect(resource)

    def _disconnect(self, resource: str) -> None:
        """From here until the next list, the real one rejects pods that ask for the resource."""
        self._current.pop(resource, None)
        del self._clients[resource]


class _Registrar:
    def __init__(self, kubelet: Kubelet) -> None:
        self._kubelet = kubelet

    def Register(self, request: pb.RegisterRequest, context: grpc.ServicerContext) -> pb.Empty:
        endpoint = self._kubelet.device_plugin_path / request.endpoint
        try:
            self._kubelet._connect(request.resource_name, [request.version], endpoint)
        except ValueError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        return pb.Empty()
