"""The two ways to tell the kubelet of a socket."""

import errno
import os
from collections.abc import Sequence
from typing import Protocol

import grpc

from fastdp.api import deviceplugin_pb2, registration_pb2, rpc
from fastdp.kubelet import sockets
from fastdp.kubelet.link import Link
from fastdp.model import Error

DENIED = "fastdp must run as root and, under SELinux, with the type container_device_plugin_t"
_REGISTER_TIMEOUT = 15.0  # the kubelet allows itself 10 s to dial back before it answers


class Registration(Protocol):
    directory: str
    """Where our socket goes."""
    needs_new_socket: bool
    handlers: Sequence[grpc.GenericRpcHandler]

    def kubelet(self) -> object:
        """Something that differs for each run of the kubelet; None if there is no telling."""

    def announce(self, socket: str) -> None:
        """Raises Error if the kubelet could not be told of the socket of this name."""


class CallKubelet:
    """We call Register on kubelet.sock. For device plugins only."""

    needs_new_socket = False
    handlers: Sequence[grpc.GenericRpcHandler] = ()

    def __init__(self, directory: str, resource: str, version: str) -> None:
        self.directory = directory
        self._path = os.path.join(directory, "kubelet.sock")
        self._resource, self._version = resource, version

    def kubelet(self) -> object:
        return sockets.identity(self._path)

    def announce(self, socket: str) -> None:
        match sockets.knock(self._path):
            case errno.ENOENT | errno.ECONNREFUSED:
                raise Error(f"waiting for the kubelet at {self._path}")
            case errno.EACCES | errno.EPERM:
                raise Error(f"{self._path} denies access: {DENIED}")
        request = deviceplugin_pb2.RegisterRequest(
            version=self._version, endpoint=socket, resource_name=self._resource
        )
        service = deviceplugin_pb2.DESCRIPTOR.services_by_name["Registration"]
        try:
            with rpc.connect(self._path) as channel:
                rpc.method(channel, service, "Register")(request, timeout=_REGISTER_TIMEOUT)
        except grpc.RpcError as error:
            raise Error(f"Register failed: {error.details()}") from None


class AwaitWatcher:
    """The kubelet's plugin watcher finds our socket, and asks what it serves."""

    needs_new_socket = True  # the watcher looks at each socket once

    def __init__(self, directory: str, info: registration_pb2.PluginInfo, link: Link) -> None:
        self.directory = directory
        service = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
        self.handlers: Sequence[grpc.GenericRpcHandler] = [rpc.handler(service, self)]
        self._info, self._link = info, link

    def kubelet(self) -> object:
        return None  # a new kubelet comes to the sockets by itself

    def announce(self, socket: str) -> None:
        """The new socket was the announcement."""

    def GetInfo(self, _request: object, _context: object) -> registration_pb2.PluginInfo:
        if not self._link.listening:
            self._link.expect()
        return self._info

    def NotifyRegistrationStatus(
        self, status: registration_pb2.RegistrationStatus, _context: object
    ) -> registration_pb2.Empty:
        if status.plugin_registered:
            self._link.confirm()
        else:
            self._link.fail(f"the kubelet refused us: {status.error}")
        return registration_pb2.Empty()
