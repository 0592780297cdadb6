"""A kernel driver's `bind` and `unbind` files in a fake tree. It is not part of the public API."""

import os
import selectors
import threading
from typing import Self

from fastdp.testing.tree import FakeGpu, FakeTree


class FakeDriver:
    """The files are FIFOs, so a write returns a moment before it has its effect."""

    def __init__(self, tree: FakeTree, *gpus: FakeGpu) -> None:
        self._tree, self._folder = tree, (gpus[0].sysfs / "driver").resolve()
        self.bound = {gpu.address: gpu for gpu in gpus}
        self._vendors = {gpu.address: int((gpu.sysfs / "vendor").read_text(), 0) for gpu in gpus}
        self.calls: list[tuple[str, str]] = []  # Each verb that had an effect, and its address.
        self._folder.mkdir(parents=True, exist_ok=True)
        self._files = {verb: self._make(verb) for verb in ("unbind", "bind")}
        self._thread, self._stopped = threading.Thread(target=self._serve), False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        os.write(self._files["bind"], b"\n")
        self._thread.join()
        for descriptor in self._files.values():
            os.close(descriptor)

    def _make(self, verb: str) -> int:
        os.mkfifo(self._folder / verb)
        return os.open(self._folder / verb, os.O_RDWR | os.O_NONBLOCK)

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            for verb, descriptor in self._files.items():
                selector.register(descriptor, selectors.EVENT_READ, verb)
            while not self._stopped:
                # If both wait, the unbind was written first.
                verb = max(key.data for key, _ in selector.select())
                for address in os.read(self._files[verb], 4096).decode().split():
                    self._apply(verb, address)

    def _apply(self, verb: str, address: str) -> None:
        if (verb == "bind") == (address in self.bound):
            return
        if verb == "unbind":
            self._tree.unplug(self.bound.pop(address))
        else:
            name, vendor = self._folder.name, self._vendors[address]
            self.bound[address] = self._tree.plug(address, driver=name, vendor=vendor)
        self.calls.append((verb, address))
