"""Stores a refused config edit, so that a restart does not apply it unseen.

The file STATE_DIR/refused-v1/CHECKSUM.json is named after what was refused, since several daemons
may share the directory.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastdp.allocations.promises import Stake
from fastdp.host import statefile
from fastdp.runtime.watchdog import unwatched


class Inputs(NamedTuple):
    """All that decides which resources the files give."""

    texts: Mapping[str, str]  # By path.
    labels: dict[str, str]  # Those of the selectors that the node met.


class Record(NamedTuple):
    last_good: Inputs
    stakes: Sequence[Stake]


class Refusals:
    def __init__(self, state_dir: str) -> None:
        self._folder = os.path.join(state_dir, "refused-v1")
        self._standing: str | None = None

    @unwatched()
    def recall(self, refused: Inputs) -> Record | None:
        if record := statefile.load(path := self._path(refused), _decode):
            self._replace(path)
        return record

    def store(self, refused: Inputs, record: Record) -> None:
        """Replaces the earlier refusal. Raises OSError."""
        stakes = [stake._asdict() for stake in record.stakes]
        statefile.save(
            path := self._path(refused), {**record.last_good._asdict(), "stakes": stakes}
        )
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


def _decode(record: dict[str, Any]) -> Record:
    stakes = [
        Stake(each["change"], each["resource"], each["driver"], list(map(str, each["ids"])))
        for each in record["stakes"]
    ]
    texts = {path: str(text) for path, text in record["texts"].items()}
    return Record(Inputs(texts, dict(record["labels"])), stakes)
