"""Serves and calls a service from its descriptor, so that no stubs need generating."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, cast
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

# Nobody reads channelz, and a Unix socket's bandwidth needs no measuring. Both slow a connection.
_LEAN = [("grpc.enable_channelz", 0), ("grpc.http2.bdp_probe", 0)]


def target(path: str | os.PathLike[str]) -> str:
    """gRPC percent-decodes a socket's path."""
    return "unix:" + quote(os.fsencode(os.path.abspath(path)))


def server(pool: Executor, handlers: Sequence[grpc.GenericRpcHandler]) -> grpc.Server:
    return grpc.server(cast(Any, pool), list(handlers), options=_LEAN)


def connect(path: str | os.PathLike[str], agent: str = "fastdp") -> grpc.Channel:
    options = [
        # With the shared pool, a new channel would inherit a failed one's back-off of seconds.
        ("grpc.use_local_subchannel_pool", 1),
        # If the server goes just as we connect, gRPC can retry the unsent call in a tight loop
        # until its deadline, and keep every attempt: gigabytes. Callers have their own retries.
        ("grpc.enable_retries", 0),
        ("grpc.default_authority", "localhost"),  # Some servers refuse an escaped path as a host.
        *_LEAN,
        ("grpc.primary_user_agent", agent),
    ]
    return grpc.insecure_channel(target(path), options)


def handler(
    service: ServiceDescriptor, servicer: object, package: str = ""
) -> grpc.GenericRpcHandler:
    """Routes each call to the method of the same name, which may reply with encoded bytes.

    `package` names another version of the service that has the same messages.
    """
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in (each for each in service.methods if hasattr(servicer, each.name)):
        route = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        decode = GetMessageClass(method.input_type).FromString
        methods[method.name] = route(getattr(servicer, method.name), decode, _encode)
    return grpc.method_handlers_generic_handler(_name(service, package), methods)


def method(
    channel: grpc.Channel,
    service: ServiceDescriptor,
    name: str,
    decode: Callable[[bytes], object] | None = None,
    package: str = "",
) -> Any:
    """A callable for one of the service's methods."""
    described = service.methods_by_name[name]
    call: Any = channel.unary_stream if described.server_streaming else channel.unary_unary
    decode = decode or GetMessageClass(described.output_type).FromString
    return call(f"/{_name(service, package)}/{name}", _encode, decode)


def _name(service: ServiceDescriptor, package: str) -> str:
    return f"{package or service.file.package}.{service.name}"


def _encode(message: Message | bytes) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()
