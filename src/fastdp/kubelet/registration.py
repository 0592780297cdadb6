"""The two ways to tell the kubelet of a socket."""

import errno
import os
import time
from collections.abc import Sequence
from typing import Protocol

import grpc

from fastdp.api import deviceplugin_pb2, registration_pb2, rpc
from fastdp.kubelet import sockets
from fastdp.kubelet.link import Link
from fastdp.model import Error
from fastdp.runtime.latency import HEAD_START

DENIED = "fastdp must run as root and, under SELinux, with the type container_device_plugin_t"
_REGISTER_TIMEOUT = 15.0  # The kubelet may take 10 s to call us back before it answers.


class Registration(Protocol):
    directory: str
    """Where our socket goes."""
    elsewhere: Sequence[str]
    """Other directories in which another instance's socket may be."""
    is_watched: bool
    """Whether the kubelet deregisters a plugin whose socket goes."""
    handlers: Sequence[grpc.GenericRpcHandler]

    def kubelet(self) -> object:
        """Something that differs for each run of the kubelet; None if there is no telling."""

    def check(self) -> None:
        """Raises Error if there is no kubelet to tell."""

    def announce(self, socket: str) -> None:
        """Raises Error if the kubelet could not be told of the socket of this name."""


class CallKubelet:
    """We call Register on kubelet.sock. For device plugins only."""

    is_watched = False
    handlers: Sequence[grpc.GenericRpcHandler] = ()

    def __init__(
        self, directory: str, resource: str, version: str, elsewhere: Sequence[str]
    ) -> None:
        self.directory, self.elsewhere = directory, elsewhere
        self._path = os.path.join(directory, "kubelet.sock")
        self._resource, self._version = resource, version
        self._channel: grpc.Channel | None = None  # It connects only at its one call.

    def kubelet(self) -> object:
        return sockets.identity(self._path)

    def check(self) -> None:
        self._channel = self._channel or rpc.connect(self._path)  # This gets it done while we wait.
        match sockets.try_connect(self._path):
            case errno.ENOENT | errno.ECONNREFUSED:
                raise Error(f"waiting for the kubelet at {self._path}")
            case errno.EACCES | errno.EPERM:
                raise Error(f"{self._path} denies access: {DENIED}")

    def announce(self, socket: str) -> None:
        request = deviceplugin_pb2.RegisterRequest(
            version=self._version, endpoint=socket, resource_name=self._resource
        )
        service = deviceplugin_pb2.DESCRIPTOR.services_by_name["Registration"]
        channel, self._channel = self._channel or rpc.connect(self._path), None
        try:
            with channel:
                rpc.method(channel, service, "Register")(request, timeout=_REGISTER_TIMEOUT)
                time.sleep(HEAD_START)  # The kubelet is asking for its first list now.
        except grpc.RpcError as error:
            raise Error(f"Register failed: {error.details()}") from None


class AwaitWatcher:
    """The kubelet's plugin watcher finds our socket, and asks what it serves."""

    is_watched = True

    def __init__(
        self,
        directory: str,
        info: registration_pb2.PluginInfo,
        link: Link,
        elsewhere: Sequence[str] = (),
    ) -> None:
        self.directory, self.elsewhere = directory, elsewhere
        service = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
        self.handlers: Sequence[grpc.GenericRpcHandler] = [rpc.handler(service, self)]
        self._info, self._link = info, link

    def kubelet(self) -> object:
        return None  # a new kubelet comes to the sockets by itself

    def check(self) -> None:
        """There is no telling."""

    def announce(self, socket: str) -> None:
        """The new socket was the announcement."""

    def GetInfo(self, _request: object, _context: object) -> registration_pb2.PluginInfo:
        self._link.info_requested()
        return self._info

    def NotifyRegistrationStatus(
        self, status: registration_pb2.RegistrationStatus, _context: object
    ) -> registration_pb2.RegistrationStatusResponse:
        if status.plugin_registered:
            self._link.confirm()
        else:
            self._link.fail(f"the kubelet refused us: {status.error}")
        return registration_pb2.RegistrationStatusResponse()
