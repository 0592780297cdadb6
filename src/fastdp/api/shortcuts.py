"""The only code that uses grpcio's private API, to save waking threads for each message.

If a release of grpcio changes what it relies on, the caller takes the public way instead.
"""

import contextlib
import importlib
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

log = logging.getLogger(__name__)

_CHANGED = ImportError, AttributeError, TypeError, ValueError
_SENDING = "fastdp send"  # While this is among a call's due operations, its server keeps polling.


class Sender:
    """Sends on a server's stream from any thread, without waiting for the client."""

    def __init__(self, context: Any, on_sent: Callable[[], None]) -> None:
        """`on_sent` is called in gRPC's thread when a message has left, or the call has ended."""
        self._on_sent = on_sent
        try:
            server = _private()
            self._state, self._call = context._state, context._rpc_event.call
            self._message = server.cygrpc.SendMessageOperation
            self._is_active = server._is_rpc_state_active
            self._finish = server._send_message(self._state, _SENDING)
            self._lock, self._due = self._state.condition._lock, self._state.due
            self._works = True
        except _CHANGED as error:
            self._give_up(error)

    def send(self, message: bytes) -> bool:
        """Returns whether it began. The handler must have sent once, and no send be under way."""
        if not self._works:
            return False
        try:
            with self._lock:
                if not self._is_active(self._state):
                    return False
                if self._call.start_server_batch((self._message(message, 0),), self._sent):
                    return False  # That was an error code.
                self._due.add(_SENDING)
        except _CHANGED as error:
            self._give_up(error)
        return self._works

    def _sent(self, event: object) -> object:
        try:
            return self._finish(event)
        finally:
            self._on_sent()

    def _give_up(self, error: Exception) -> None:
        log.debug("grpcio has changed, so lists take a little longer: %r", error)
        self._works = False


class Receiver(Executor):
    """Stands in for a server's pool, and starts each call only once its request has come.

    grpcio would wake a worker to ask for the request, and wake it again when that is there.
    """

    def __init__(self, pool: Executor, post: Callable[[Callable[[], object]], None]) -> None:
        """`post` gives the pool work whose result nobody wants."""
        self._pool, self._post, self._responders = pool, post, set[object]()
        try:
            server = _private()
            self._receive = server.cygrpc.ReceiveMessageOperation
            self._decoder, self._token = server._receive_message, server._RECEIVE_MESSAGE_TOKEN
            self._is_active = server._is_rpc_state_active
            self._responders = {server._unary_response_in_pool, server._stream_response_in_pool}
        except _CHANGED as error:
            log.debug("grpcio has changed, so calls take a little longer: %r", error)

    def submit(self, run: Any, /, *work: Any, **options: Any) -> Any:
        """grpcio holds the call's lock meanwhile. Each of our methods takes one request."""
        if work[0] in self._responders:
            with contextlib.suppress(*_CHANGED):
                return self._receive_first(run, *work)
        return self._pool.submit(run, *work, **options)

    def _receive_first(self, run: Any, *work: Any) -> None:
        respond, event, state, handler, await_request, decode, encode = work
        take = self._decoder(state, event.call, decode)
        # If grpcio has renamed either of these, this fails while the call can still be handed back.
        due, _ = state.due, state.request

        def request() -> object:
            """If none came, or the call was cancelled, grpcio's own wait ends it as it should."""
            is_ready = state.request is not None and self._is_active(state)
            return state.request if is_ready else await_request()

        def on_received(received: object) -> object:
            outcome = take(received)
            self._post(partial(run, respond, event, state, handler, request, decode, encode))
            return outcome

        event.call.start_server_batch((self._receive(0),), on_received)
        due.add(self._token)


def _private() -> Any:
    return importlib.import_module("grpc._server")
