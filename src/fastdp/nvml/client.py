"""The daemon's end of NVML's process."""

import contextlib
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from functools import partial
from time import monotonic
from typing import IO, Any, cast

from fastdp.nvml.records import XID_MESSAGE, Failure, Xid
from fastdp.runtime.latency import note_event

TIMEOUT = 5.0  # Seconds.

OnXid = Callable[[Xid, Callable[[], object]], object]
"""Takes an XID, and a function that waits until the next one, for a millisecond at most."""


class Reply(Future[Any]):
    def __init__(self, key: Hashable) -> None:
        super().__init__()
        self.key, self.asked_at = key, monotonic()

    def answer(self, timeout: float = TIMEOUT) -> Any:
        """Raises Failure. The time counts from the question, so a stuck call costs it once."""
        if not wait([self], self.asked_at + timeout - monotonic()).done:
            raise Failure(f"no answer within {timeout:g} s")
        return self.result()


class Nvml:
    """One process, and so one initialisation of the library. Thread-safe. May raise OSError."""

    def __init__(self, library: str, on_xid: OnXid, on_crash: Callable[[], object]) -> None:
        """`on_crash` is not called for a process that dies young, which would make a tight loop."""
        xids, its_end = os.pipe()
        self._xids = os.fdopen(xids, "rb", buffering=0)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fastdp.nvml", str(its_end)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[its_end],
                start_new_session=True,  # A terminal's signals must reach only the daemon.
            )
        finally:
            os.close(its_end)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._on_crash = on_crash
        self._waiting: dict[int, Reply] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self.end: str | None = None  # Why it takes no more calls.
        self.gone = threading.Event()  # A process that is stuck in the kernel outlives `close`.
        self.started = self.call("start", library)
        threading.Thread(target=self._read, name="nvml", daemon=True).start()
        threading.Thread(target=self._hear, args=[on_xid], name="xids", daemon=True).start()

    def call(self, method: str, *arguments: Hashable) -> Reply:
        """Joins a call of that method about the same thing, so that none pile up behind a hang."""
        reply = Reply((method, *arguments[:1]))
        with self._lock:
            for earlier in self._waiting.values():
                if earlier.key == reply.key:
                    return earlier
            if self.end:
                reply.set_exception(Failure(self.end))
                return reply
            self._waiting[number := next(self._numbers)] = reply
            with contextlib.suppress(BrokenPipeError):  # The reader then fails the reply.
                self._requests.write(pickle.dumps((number, method, arguments)))
                self._requests.flush()
        return reply

    def longest_wait(self) -> float:
        """The age in seconds of the oldest call that has no answer."""
        with self._lock:
            return max((monotonic() - each.asked_at for each in self._waiting.values()), default=0)

    def close(self) -> None:
        self._fail("NVML was closed")
        self._process.kill()

    def _hear(self, on_xid: OnXid) -> None:
        (waiting := select.poll()).register(self._xids, select.POLLIN)
        listen = partial(waiting.poll, 1)
        read, size, unpack = self._xids.read, XID_MESSAGE.size, XID_MESSAGE.unpack
        try:
            while message := read(size):
                note_event()
                uuid, number, gpu_instance, compute_instance = unpack(message)
                on_xid(Xid(uuid.decode(), number, gpu_instance, compute_instance), listen)
        finally:
            self._process.kill()  # If this thread has failed, nobody would hear its XIDs.
            self._xids.close()

    def _read(self) -> None:
        with cast(IO[bytes], self._process.stdout) as replies:
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    self._resolve(*pickle.load(replies))
            self._process.kill()
        status = self._process.wait()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        if self._fail(f"NVML crashed ({how})") and monotonic() > self.started.asked_at + TIMEOUT:
            self._on_crash()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self.gone.set()

    def _resolve(self, number: int, result: object) -> None:
        with self._lock:
            reply = self._waiting.pop(number, None)
        if reply and isinstance(result, Failure):
            reply.set_exception(result)
        elif reply:
            reply.set_result(result)

    def _fail(self, why: str) -> bool:
        """Returns whether it took calls until now."""
        with self._lock:
            was_open, self.end = not self.end, self.end or why
            waiting, self._waiting = self._waiting, {}
        for reply in waiting.values():
            reply.set_exception(Failure(why))
        return was_open
