"""Stores the last good config beside an invalid edit, so that a restart still serves it.

The file STATE_DIR/refused-v1/CHECKSUM.json is named after what was refused, since several daemons
may share the directory.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastdp.host import statefile
from fastdp.runtime.watchdog import unwatched


class Inputs(NamedTuple):
    """All that decides which resources the files give."""

    texts: Mapping[str, str]  # By path.
    labels: dict[str, str]  # Those of the selectors that the node met.


class Refusals:
    def __init__(self, state_dir: str) -> None:
        self._folder = os.path.join(state_dir, "refused-v1")
        self._standing: str | None = None

    @unwatched()
    def recall(self, refused: Inputs) -> Inputs | None:
        """The last good inputs, if these were refused."""
        if last_good := statefile.load(path := self._path(refused), _decode):
            self._replace(path)
        return last_good

    def store(self, refused: Inputs, last_good: Inputs) -> None:
        """Replaces the earlier refusal. Raises OSError."""
        # The format requires `stakes`, which only a valid edit could have had.
        statefile.save(path := self._path(refused), {**last_good._asdict(), "stakes": []})
        self._replace(path)

    @unwatched()
    def forget(self) -> None:
        self._replace(None)

    def _replace(self, path: str | None) -> None:
        if self._standing and self._standing != path:
            with contextlib.suppress(OSError):
                os.unlink(self._standing)
        self._standing = path

    def _path(self, inputs: Inputs) -> str:
        checksum = zlib.crc32(json.dumps(inputs, sort_keys=True).encode())
        return os.path.join(self._folder, f"{checksum:08x}.json")


def _decode(record: dict[str, Any]) -> Inputs:
    return Inputs(
        {path: str(text) for path, text in record["texts"].items()}, dict(record["labels"])
    )
