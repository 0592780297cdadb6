"""Spares the pods that got their IDs before a device's number of IDs changed.

One ID out of one is the whole GPU, and one out of four is a quarter. The kubelet says only which
IDs a pod holds, so STATE_DIR/evict-v1/RESOURCE/ids.json remembers what they were worth.
"""

import json
import os
from collections.abc import Mapping, Set
from pathlib import Path

from fastdp.allocations.holders import Holders
from fastdp.host import files

VERSION = 1


def spared(folder: Path, resource: str, counts: Mapping[str, int], holders: Holders) -> Set[str]:
    """Each pod as namespace/name. `counts` is how many IDs each device has now."""
    path = str(folder / "ids.json")
    record = _read(path)
    earlier, pods = record or ({}, set())
    if not record or any(earlier.get(name, count) != count for name, count in counts.items()):
        holders.refresh()
        pods = holders.pods_with(resource)
    elif pods:
        pods = pods & holders.pods_with(resource)
    if (now := ({**earlier, **counts}, pods)) != record:
        text = json.dumps({"version": VERSION, "ids": now[0], "spared": sorted(pods)})
        files.write_atomically(path, text + "\n")
    return pods


def _read(path: str) -> tuple[dict[str, int], set[str]] | None:
    """None if the file is damaged, and so may have hidden a change."""
    if os.path.exists(path):
        return files.read_record(path, VERSION, _parse)
    # We may have set it aside, and then failed to ask the kubelet or to write a new one.
    return None if os.path.exists(f"{path}.damaged") else ({}, set())


def _parse(stored: object) -> tuple[dict[str, int], set[str]]:
    match stored:
        case {"ids": dict(counts), "spared": list(pods)}:
            return counts, set(map(str, pods))
    raise ValueError(stored)
