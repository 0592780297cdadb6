"""The threads that run an endpoint's gRPC calls."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fastdp.runtime import calls

WORKERS = 128  # Every pod's Prepare may wait for the API server. Threads start only when needed.


class Pool(calls.Pool):
    """Knows which calls are still running."""

    def __init__(self) -> None:
        super().__init__(WORKERS, "grpc")
        self.running: set[Future[Any]] = set()

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(work, *args, **kwargs)
        self.running.add(future)
        future.add_done_callback(self.running.discard)
        return future
