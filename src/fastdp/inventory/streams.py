"""The open streams to the kubelet, which hear of each snapshot before anything else does."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from fastdp.inventory.snapshot import Snapshot

_OnChange = Callable[[Snapshot], object]
_OnLoss = Callable[[Iterable[str]], object]


class Streams:
    """Hooks run in the publisher's thread, under the reconciler's lock, and must not block."""

    def __init__(self) -> None:
        self._hooks: dict[str, dict[_OnChange, _OnLoss | None]] = {}  # By plugin.

    @contextlib.contextmanager
    def subscribed(
        self, plugin: str, on_change: _OnChange, on_loss: _OnLoss | None = None
    ) -> Iterator[None]:
        """`on_loss` gets the lost units' keys, before the snapshot with that loss is worked out."""
        hooks = self._hooks.setdefault(plugin, {})
        hooks[on_change] = on_loss
        try:
            yield
        finally:
            del hooks[on_change]

    def send_loss(self, plugin: str, keys: Iterable[str]) -> bool:
        """Returns whether any stream takes losses ahead of the snapshot."""
        is_taken = False
        for on_loss in list(self._hooks.get(plugin, {}).values()):
            if on_loss:
                on_loss(keys)
                is_taken = True
        return is_taken

    def send(self, snapshot: Snapshot) -> None:
        for hooks in list(self._hooks.values()):
            for on_change in list(hooks):
                on_change(snapshot)
