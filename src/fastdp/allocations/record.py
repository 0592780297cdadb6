"""STATE_DIR/allocations-v1/PLUGIN.json remembers each holder's terms, and what was on offer.

No reply waits for it to be written, and it has no lock. Without it, or when it lags, the kubelet's
records still show who has what, only with shares that may be overstated.

`offered` has the terms that are or lately were on offer, as `Terms.encode` gives them. Each of
`allocations` has `holder`, `containers`, `ids`, `ours`, `terms` and, optionally, `origin`: the
parts and the boot ID of its last start.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fastdp.host import files, statefile
from fastdp.inventory.snapshot import Reservation, Snapshot
from fastdp.inventory.terms import Allocation, Holder, Origin, Terms
from fastdp.inventory.unit import Part
from fastdp.model import Container
from fastdp.parsing.names import slug

_Content = tuple[list[Terms], list[Allocation]]


class AllocationFiles:
    def __init__(self, state_dir: str, writer: statefile.Writer) -> None:
        self._state_dir, self._writer = state_dir, writer
        self._folder = os.path.join(state_dir, "allocations-v1")
        self._loaded: set[str] = set()  # The paths that were there at the start.
        self._saved: dict[str, _Content] = {}  # By plugin.

    def load(self, until: float) -> Snapshot:
        """What earlier instances knew. Their offers stay reserved until that moment."""
        allocations, reservations = defaultdict(list), dict[Terms, Reservation]()
        for name in files.list_folder(self._folder) if self._state_dir else ():
            path = os.path.join(self._folder, name)
            if name.endswith(".json") and (content := statefile.load(path, _decode)):
                self._loaded.add(path)
                reservations |= dict.fromkeys(content[0], Reservation(until))
                for each in content[1]:
                    allocations[each.terms.key].append(each)
        return Snapshot(allocations=dict(allocations), reservations=reservations)

    def resized(self, holders: Sequence[Holder]) -> set[str]:
        """The keys of those that evict-v1 lists as having got their IDs on other terms."""
        spared = {
            plugin: statefile.load(
                f"{self._state_dir}/evict-v1/{slug(plugin)}/ids.json", lambda r: set(r["spared"])
            )
            for plugin in {each.plugin for each in holders}
            if self._path(plugin) not in self._loaded
        }
        return {h.key for h in holders if (spared.get(h.plugin) or set()) & set(map(str, h.pods))}

    def save(self, snapshot: Snapshot) -> None:
        """Leaves alone the files of plugins that concern only other daemons."""
        placement = snapshot.placement
        mine = {*placement.plugins, *snapshot.lists, *snapshot.drivers, *self._saved}
        mine.update(t.plugin for wait in snapshot.withheld.values() for t in wait.terms())
        elsewhere = {terms.plugin for terms, r in snapshot.reservations.items() if r.is_elsewhere}
        mine -= elsewhere - placement.plugins.keys()
        contents: dict[str, _Content] = {plugin: ([], []) for plugin in mine if self._state_dir}
        for terms, reservation in snapshot.reservations.items():
            if terms.plugin in contents and not reservation.is_elsewhere:
                contents[terms.plugin][0].append(terms)
        for each in snapshot.every_allocation():
            is_in_claim = each.terms == each.holder.terms  # A claim's record has its first terms.
            if each.terms.plugin in contents and each.is_recorded and not is_in_claim:
                contents[each.terms.plugin][1].append(each)
        for plugin, content in contents.items():
            if content != self._saved.get(plugin):
                fields = _encode(content) if any(content) else None
                self._writer.save(self._path(plugin), fields, "who holds which device")
        self._saved = contents

    def _path(self, plugin: str) -> str:
        return os.path.join(self._folder, f"{slug(plugin)}.json")


def _encode(content: _Content) -> dict[str, object]:
    offered, held = content
    allocations = [
        {
            "holder": each.holder.key,
            "containers": each.holder.containers,
            "ids": each.ids,
            "terms": each.terms.encode(),
            "ours": each.is_ours,
            "origin": each.origin and [sorted(each.origin.parts), each.origin.boot_id],
        }
        for each in held
    ]
    return {"offered": [terms.encode() for terms in offered], "allocations": allocations}


def _decode(record: dict[str, Any]) -> _Content:
    held = []
    for each in record["allocations"]:
        terms, ids = Terms.decode(each["terms"]), tuple(map(str, each["ids"]))
        containers = tuple(Container(*map(str, names)) for names in each["containers"])
        holder = Holder(str(each["holder"]), terms.plugin, ids, containers)
        if not (ids and holder.key and (containers or terms.is_dra)):
            raise ValueError(each)
        origin = _origin(*each["origin"]) if each.get("origin") else None
        held.append(Allocation(holder, terms, ids, bool(each["ours"]), origin))
    return list(map(Terms.decode, record["offered"])), held


def _origin(parts: Any, boot_id: object) -> Origin:
    return Origin(frozenset(Part(str(name), str(piece)) for name, piece in parts), str(boot_id))
