"""Works out which hardware each holder has, and on which terms. Pure functions.

A holder's terms are settled when it is first seen, and remembered from then on. If we did not grant
it ourselves, the kubelet's records must tell: its reply shows the hardware, and the resource's list
shows how many IDs that hardware had. Every doubt is settled in favour of a larger share.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cache

from fastdp.allocations.reading import Reading
from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Entry, Placement, reached_by
from fastdp.inventory.terms import Allocation, Holder, Origin, Terms, is_driver, naming, parts_of

_SHARE_NUMBER = re.compile(r"(-|::)\d{1,7}$")


def follow(terms: Terms, placement: Placement) -> Terms:
    """IDs that mean what they meant go with their device, as when like cards swap numbers."""
    item = placement.by_naming.get(terms.naming)
    if not item or item.terms == terms:
        return terms
    if not terms.is_dra:  # The kubelet replays the first reply for good.
        return item.terms._replace(nodes=terms.nodes, handle=terms.handle)
    # A claim's spec follows its GPU, but a running container keeps the nodes that it had.
    had = terms.nodes if terms.boot_id == item.terms.boot_id else frozenset()
    return item.terms._replace(nodes=item.terms.nodes | had)


class Resolver:
    def __init__(
        self,
        placement: Placement,
        reading: Reading,
        ours: Set[str],
        cordons: Set[str],
        boot_id: str,
    ) -> None:
        """`ours` has the names that fastdp serves or has served."""
        self._cordons = cordons
        self._placement, self._ours, self._boot_id = placement, ours, boot_id
        self._lists, self._resized = reading.lists, reading.resized
        self._listed = cache(self._find_listed)
        self._naming = cache(
            lambda plugin, key, *more: naming(plugin, placement.by_key[key].unit, *more)
        )

    def resolve(
        self, holders: Iterable[Holder], known: Iterable[Allocation], grants: Sequence[Allocation]
    ) -> Iterator[Allocation]:
        by_holder = defaultdict(list)
        for each in known:
            by_holder[each.holder.key].append(each)
        granted = {(each.terms.plugin, one): each.terms for each in grants for one in each.ids}
        for holder in holders:
            found = by_holder[holder.key]
            if len(found) == 1 and self._is_settled(found[0], holder):
                yield found[0]
                continue
            if rest := set(holder.ids).difference(*(each.ids for each in found)):
                found = [*found, *self._first_seen(holder, rest, granted)]
            for each in found:
                is_ours = each.is_ours or holder.plugin in self._ours
                terms = follow(each.terms, self._placement)
                if holder.key in self._resized:
                    terms = terms._replace(naming="", shares=len(each.ids))
                origin = each.origin or Origin(each.terms.parts, self._boot_id)
                if not origin.parts and self._is_open_to(terms):
                    origin = origin._replace(parts=terms.parts)
                yield Allocation(holder, terms, each.ids, is_ours, None if terms.is_dra else origin)

    def terms_of_list(self, resource: str) -> list[Terms]:
        """What the kubelet's list of a resource stands for, whoever sent it."""
        if self._is_our_list(resource):  # As after most restarts.
            return [item.terms for item in self._placement.of_plugin(resource)]
        listed = self._listed(resource).items()
        return [self._terms(Holder("", resource, ()), self._entry(key), ids) for key, ids in listed]

    def _is_settled(self, known: Allocation, holder: Holder) -> bool:
        """Whether a claim's allocation would come out the same, as nearly all do in each plan."""
        is_same = known.holder == holder and known.ids == holder.ids and known.is_ours
        terms = known.terms
        is_plain = terms.is_dra and not known.origin and holder.key not in self._resized
        return is_same and is_plain and follow(terms, self._placement) is terms

    def _is_open_to(self, terms: Terms) -> bool:
        """Whether any pod of the resource could be given that device now."""
        entry = self._placement.by_key.get(terms.key)
        is_its = isinstance(entry, Item) and entry.terms.plugin == terms.plugin
        return bool(entry and is_its and self._cordons.isdisjoint(reached_by(entry.unit)))

    def _first_seen(
        self, holder: Holder, ids: Set[str], granted: Mapping[tuple[str, str], Terms]
    ) -> Iterator[Allocation]:
        by_terms = defaultdict(list)
        for each in sorted(ids):
            by_terms[holder.terms or granted.get((holder.plugin, each))].append(each)
        for terms, own in by_terms.items():
            if terms:
                yield Allocation(holder, terms, tuple(own))
            else:
                yield from self._infer(holder, set(own))

    def _infer(self, holder: Holder, ids: Set[str]) -> Iterator[Allocation]:
        words = {*ids, *(_SHARE_NUMBER.sub("", each) for each in ids), holder.plugin}
        if self._placement.names.isdisjoint(words | holder.mentions):
            return  # Every plan meets other plugins' pods again, so this spares it the search.
        found = self._by_ids(holder, ids) or self._by_reply(holder, ids)
        # Since the reply was made, its nodes may have passed to GPUs that its IDs do not name.
        named = {node for key in found for node in self._entry(key).unit.paths()}
        strays = (holder.mentions & self._placement.by_node.keys()) - named
        for key, own in found.items():
            entry = self._entry(key)
            terms = self._terms(holder, entry, self._siblings(holder, entry, own))
            if entry.kind.is_hardware and terms.nodes:
                terms = terms._replace(nodes=terms.nodes | strays)
            if terms.handle and holder.mentions.isdisjoint((terms.handle, key)):
                terms = terms._replace(handle="something else")
            origin = Origin(terms.parts if _names(holder, entry) else frozenset(), self._boot_id)
            yield Allocation(holder, terms, tuple(sorted(own)), _is_signed(holder), origin)

    def _by_ids(self, holder: Holder, ids: Set[str]) -> dict[str, Set[str]]:
        """The IDs that name each unit, by its key. The holder's own resource has the first pick."""

        def is_its(entry: Entry) -> bool:
            names = (entry.terms.plugin, entry.resource.name) if isinstance(entry, Item) else ()
            return holder.plugin in names

        by_stem, rest, found = defaultdict(list), set(ids), dict[str, Set[str]]()
        for each in ids:
            if (stem := _SHARE_NUMBER.sub("", each)) != each:
                by_stem[stem].append(each)
        for entry in sorted(self._placement.entries, key=is_its, reverse=True):
            unit, is_hardware = entry.unit, entry.kind.is_hardware
            names = [unit.key, unit.address, unit.hardware.dra_name] if is_hardware else []
            # IDs like 0 or card0 mean nothing outside their own resource, unless the reply agrees.
            is_meant = is_its(entry) or not holder.mentions.isdisjoint(unit.nodes)
            if is_meant or (is_hardware and (unit.name in holder.mentions or not holder.key)):
                names.append(unit.name)
            own = {each for name in names if name for each in (name, *by_stem.get(name, ()))}
            if is_meant and isinstance(entry, Item):
                own.update(rest.intersection(entry.ids), rest.intersection(entry.device.ids))
            if own := own & rest:
                found[unit.key], rest = own, rest - own
        return found

    def _by_reply(self, holder: Holder, ids: Set[str]) -> dict[str, Set[str]]:
        """For IDs of another plugin's making. Every GPU that the reply reaches is held whole."""
        if holder.plugin.endswith("monitoring"):  # Intel's resource for watching all of them.
            return {}
        return {
            unit.key: ids
            for unit, kind, *_ in self._placement.entries
            if (kind.is_hardware or unit.resource == holder.plugin)
            and not holder.mentions.isdisjoint([unit.key, unit.address, *unit.paths()])
        } | {
            unit.key: ids
            for node, unit in self._placement.by_node.items()
            if node.rpartition("/")[0] in holder.mentions
        }

    def _siblings(self, holder: Holder, entry: Entry, ids: Set[str]) -> Set[str]:
        """All the IDs that the device had when the holder got these."""
        if self._lists is not None and not is_driver(holder.plugin):
            listed = self._listed(holder.plugin).get(entry.unit.key, frozenset())
            return listed if ids <= listed else listed | ids
        if isinstance(entry, Item) and entry.terms.plugin == holder.plugin:
            return set(entry.ids) | ids
        return ids

    def _find_listed(self, resource: str) -> dict[str, frozenset[str]]:
        ids = set((self._lists or {}).get(resource, "").splitlines())
        found = self._by_ids(Holder("", resource, ()), ids)
        return {key: frozenset(ids) for key, ids in found.items()}

    def _is_our_list(self, resource: str) -> bool:
        """Whether the kubelet lists just what we offer. It copies none of the many IDs."""
        if not (text := (self._lists or {}).get(resource)):
            return False
        offered, lines = self._placement.by_id(resource), (m[0] for m in re.finditer(".+", text))
        return text.count("\n") + 1 == len(offered) == sum(each in offered for each in lines)

    def _terms(self, holder: Holder, entry: Entry, ids: Set[str]) -> Terms:
        unit, plugin = entry.unit, holder.plugin
        if isinstance(entry, Item):
            terms = entry.terms
        else:
            terms = Terms("", "", "", unit.name, unit.key, 1, parts_of(unit), frozenset(unit.nodes))
            terms = terms._replace(kind=entry.kind.name)
        if holder.key and terms.setup not in holder.mentions:
            terms = terms._replace(setup="")
        if holder.share:
            its_naming = naming(plugin, unit, ids, shareable=holder.share.is_shared)
            return terms._replace(plugin=plugin, naming=its_naming, shares=len(ids))
        its_naming = self._naming(plugin, unit.key, frozenset(ids), terms.setup)
        return terms._replace(plugin=plugin, resource=plugin, naming=its_naming, shares=len(ids))

    def _entry(self, key: str) -> Entry:
        return self._placement.by_key[key]


def _names(holder: Holder, entry: Entry) -> bool:
    """Whether its IDs or reply show that it was given this device, and not just these numbers."""
    lasting = list(filter(None, (entry.unit.key, entry.unit.address)))
    words = *holder.ids, *holder.mentions
    return not entry.kind.is_hardware or any(name in word for name in lasting for word in words)


def _is_signed(holder: Holder) -> bool:
    """Whether its record or its reply shows that fastdp served it."""
    has_record = bool(holder.share and holder.share.uid)
    return has_record or any(each.startswith(("FASTDP_", "fastdp/")) for each in holder.mentions)
