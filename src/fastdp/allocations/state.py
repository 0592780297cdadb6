"""What the reconciler gives the code that serves the kubelet."""

from collections.abc import Callable
from typing import NamedTuple

from fastdp.allocations.edits import Editor
from fastdp.allocations.gate import Gate
from fastdp.health.counters import Counters
from fastdp.health.notices import Notices
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.streams import Streams


class NodeState(NamedTuple):
    snapshot: Callable[[], Snapshot]
    streams: Streams
    gate: Gate
    editor: Editor
    counters: Counters
    notices: Notices
    on_registered: Callable[[], object]
