"""Publishes a driver's ResourceSlices, and writes only when they are out of date."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from functools import cache, partial

from fastdp.cluster.api import ApiError, Json
from fastdp.dra import wire
from fastdp.dra.describe import Style, describe
from fastdp.dra.eviction import Evictions
from fastdp.dra.layout import PADDING, PER_CLAIM, PER_SLICE, arrange, padded, slice_count
from fastdp.dra.resourceapi import GROUP, ResourceApi, kubelet_minor
from fastdp.dra.rivalry import Rivalry
from fastdp.dra.wire import Devices
from fastdp.health.notices import Notice, Notices
from fastdp.inventory.snapshot import Snapshot
from fastdp.runtime.logs import WarnOnce

log = logging.getLogger(__name__)

Pairs = list[tuple[Devices, Json | None]]
"""Each slice's devices, with the stored slice to put them in."""


class Publisher:
    def __init__(
        self,
        api: ResourceApi,
        node: str,
        snapshot: Callable[[], Snapshot],
        style: Style,
        notices: Notices,
        evictions: Evictions | None,
    ) -> None:
        self._api, self._node, self._snapshot, self._style = api, node, snapshot, style
        self._selector = f"spec.nodeName={node},spec.driver={style.driver}"
        self._notices, self._evictions = notices, evictions
        self._no_memory, self._rivalry = WarnOnce(log), Rivalry(style.driver, notices)
        self._has_tried_taints = False
        self._dropped: set[str] = set()  # Fields whose feature gates are off.
        self.shown = Snapshot()  # What the slices showed after the last sync.
        self._stored: dict[str, Devices] = {}  # The server's version of what we sent.

    def watch(self, changed: Callable[[], object]) -> None:
        """Until the server ends the watch. The kubelet deletes our slices whenever it starts."""
        with self._api.version() as version:
            for _ in self._api.api.watch(wire.path(version), fieldSelector=self._selector):
                changed()

    def sync(self, may_write: Callable[[], bool]) -> None:
        with self._api.version() as version:
            dropped, snapshot = None, self._snapshot()
            while dropped != self._dropped:  # A dropped field changes what we publish.
                dropped = set(self._dropped)
                self._sync(version, may_write)
            self.shown = snapshot
            if self._evictions and not self._has_tried_taints:
                self._try_taints(version)

    def _try_taints(self, version: str) -> None:
        """The operator must not learn only at the first fault that no pod can be evicted."""
        devices = [{"name": "trial", "taints": [{"key": "trial", "effect": "NoExecute"}]}]
        try:
            self._learn(devices, self._try(version, {"devices": devices})["devices"])
        except ApiError as error:
            if error.may_pass:
                raise
        self._has_tried_taints = True

    def _try(self, version: str, content: Json) -> Json:
        """What the server would store of a slice."""
        pool = {"name": self._node, "generation": 1, "resourceSliceCount": 1}
        body = self._slice(version, content, pool, "trial", None)
        return wire.content(self._api.api.send("POST", wire.path(version), body, dryRun="All"))

    def _wanted(self, snapshot: Snapshot) -> Devices:
        shareable = self._style.shareable and "allowMultipleAllocations" not in self._dropped
        evicted = self._evictions.devices(snapshot) if self._evictions else set()
        style = self._style._replace(shareable=shareable, evicted=evicted)
        devices = [
            describe(name, item, snapshot.faults_of(item), style)
            for name, item in sorted(snapshot.placement.by_id(style.driver).items())
            if item.unit.key not in snapshot.withheld
            and not (snapshot.faults_of(item) and "taints" in self._dropped)
        ]
        shared = filter(_is_shareable, devices)
        if unknown := [d["name"] for d in shared if d["capacity"]["memory"]["value"] == "0"]:
            self._no_memory.warn(
                f"the VRAM of {', '.join(unknown[:8])} is unknown, so claims that ask for memory "
                "will stay pending: set `memory:` for the resource in the config file. "
                "Upstream i915, and xe before Linux 6.14, show their VRAM only to a privileged pod "
                "(in the chart, --set privileged=true)"
            )
        return devices

    def _sync(self, version: str, may_write: Callable[[], bool]) -> None:
        api, snapshot = self._api.api, self._snapshot()
        wanted, items = self._wanted(snapshot), snapshot.placement.by_id(self._style.driver)
        found = api.get(wire.path(version), fieldSelector=self._selector).get("items", [])
        self._rivalry.check(found)
        node = cache(lambda: api.get(f"/api/v1/nodes/{self._node}"))
        cuts = {each["name"]: each for each in wanted if items[each["name"]].unit.hardware.cut}
        pools, notices, spans_pools = dict[str, list[Json]](), [], False
        if any(item.unit.hardware.cut for item in items.values()):
            from fastdp.dra import counted

            support = counted.find_support(partial(self._try, version), kubelet_minor(node()))
            pools = counted.pools(snapshot, cuts, support, self._style.driver, self._node)
            spans_pools = support.needs_padding  # One request can have devices of several pools.
            notices = [] if support.counts else [Notice("CheckSettings", counted.NO_GATE)]
        self._notices.post(self._selector, notices)
        # A GPU that moves leaves its old pool first, or two claims could get it.
        own = [each for each in found if wire.pool(each).startswith(f"{self._node}/")]
        for old in (each for each in own if wire.pool(each) not in pools and may_write()):
            api.send("DELETE", wire.path(version, old))
        plain = [each for each in wanted if each["name"] not in cuts]
        # A kubelet is never newer than its scheduler, and 1.35 needs no padding.
        pads = spans_pools or (any(map(_is_shareable, plain)) and kubelet_minor(node()) < 35)
        others = [each for each in found if each not in own]
        elsewhere = [each.get("devices", []) for contents in pools.values() for each in contents]
        self._sync_node(version, plain, others, node, may_write, pads=pads, elsewhere=elsewhere)
        for name, contents in pools.items():
            olds = sorted((each for each in own if wire.pool(each) == name), key=wire.names)
            self._sync_gpu(version, name, contents, olds, node, may_write)

    def _sync_gpu(
        self,
        version: str,
        name: str,
        contents: Sequence[Json],
        found: Sequence[Json],
        node: Callable[[], Json],
        may_write: Callable[[], bool],
    ) -> None:
        """A GPU's own pool is small, so it is written whole."""
        generation = max((each["spec"]["pool"]["generation"] for each in found), default=0)
        pool = {"name": name, "generation": generation, "resourceSliceCount": len(contents)}
        stored = [(each["spec"]["pool"], wire.content(each)) for each in found]
        if stored == [(pool, self._as_stored(each)) for each in contents] or not may_write():
            return
        pool["generation"] = generation + 1
        for content, old in itertools.zip_longest(contents, found):
            if not content:
                self._api.api.send("DELETE", wire.path(version, old))
            elif self._write(version, content, pool, node()["metadata"]["uid"], old, found):
                return
        log.info("%s: published the pool %s", self._style.driver, name)

    def _as_stored(self, content: Json) -> Json:
        """The server may drop fields, so what we sent would always look out of date."""
        devices = self._stored.get(_key(content.get("devices", [])))
        return content | {"devices": devices} if devices else content

    def _sync_node(
        self,
        version: str,
        wanted: Devices,
        found: Sequence[Json],
        node: Callable[[], Json],
        may_write: Callable[[], bool],
        *,
        pads: bool,
        elsewhere: Sequence[Devices],
    ) -> None:
        """`elsewhere` has the devices of the GPUs' own pools, which `_stored` must not forget."""
        pairs, spare = _pair(wanted, found, PER_SLICE - PER_CLAIM * pads)
        if pads:
            pairs = _pad(pairs, self._style.driver)
        keys = map(_key, [*(devices for devices, _ in pairs), *elsewhere])
        self._stored = {key: self._stored[key] for key in keys if key in self._stored}
        generation = max((each["spec"]["pool"]["generation"] for each in found), default=0)
        pool = {"name": self._node, "generation": generation, "resourceSliceCount": len(pairs)}
        # The pool is complete once the last slice joins its generation, so edits go before that.
        edited = [
            (devices, old)
            for devices, old in pairs
            if old
            and old["spec"]["pool"] == pool
            and wire.devices(old) != self._stored.get(_key(devices), devices)
        ]
        behind = [
            (devices, old) for devices, old in pairs if not old or old["spec"]["pool"] != pool
        ]
        outdated = edited + behind
        # The scheduler uses a pool whose slices agree. They still do after each edit that moves no
        # device, and a partly written generation can be resumed. All else needs a new generation.
        is_resumable = 0 < len(behind) < len(pairs)
        if any(old["spec"]["pool"] == pool for old in spare) or (
            (behind or _moves_a_device(edited)) and not is_resumable
        ):
            outdated, pool["generation"] = pairs, generation + 1
        # What we found may be the work of a successor that began since we last asked.
        if (outdated or spare) and not may_write():
            return
        owner = node()["metadata"]["uid"] if outdated else ""
        for devices, old in outdated:
            if self._write(version, {"devices": devices}, pool, owner, old, found):
                return
        for old in spare:
            self._api.api.send("DELETE", wire.path(version, old))
        if outdated or spare:
            log.info(
                "%s: published %d devices in %d slices", self._style.driver, len(wanted), len(pairs)
            )

    def _write(
        self,
        version: str,
        content: Json,
        pool: Json,
        owner: str,
        old: Json | None,
        found: Sequence[Json],
    ) -> bool:
        """Returns what `_learn` does."""
        devices = content.get("devices", [])
        dated = content | {"devices": wire.with_times(devices, found)}
        body = self._slice(version, dated, pool, owner, old)
        written = self._api.api.send("PUT" if old else "POST", wire.path(version, old), body)
        self._rivalry.note(written)
        return self._learn(devices, wire.devices(written))

    def _slice(self, version: str, content: Json, pool: Json, owner: str, old: Json | None) -> Json:
        devices = content["devices"]
        if version == "v1beta1":
            devices = [{"name": d["name"], "basic": wire.without(d, "name")} for d in devices]
        node = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": owner}
        named = (
            old["metadata"]
            if old
            else {"generateName": f"{self._node[:180].rstrip('.-')}-{self._style.driver}-"}
        )
        return {
            "apiVersion": f"{GROUP}/{version}",
            "kind": "ResourceSlice",
            "metadata": named | {"ownerReferences": [node | {"controller": True}]},
            "spec": {
                "driver": self._style.driver,
                "nodeName": self._node,
                "pool": pool,
                **content,
                "devices": devices,
            },
        }

    def _learn(self, sent: Devices, stored: Devices) -> bool:
        """Returns whether the server dropped a field that we did not know it would."""
        self._stored[_key(sent)] = stored
        dropped = {
            key for ours, its in zip(sent, stored, strict=False) for key in ours.keys() - its.keys()
        }
        news = dropped - self._dropped
        self._dropped |= news
        self._notices.post(self, map(self._explain, sorted(self._dropped)))
        return bool(news)

    def _explain(self, field: str) -> Notice:
        instead = {
            "taints": "no DRADeviceTaints: unhealthy devices are withdrawn instead",
            "allowMultipleAllocations": "no DRAConsumableCapacity: GPUs are offered whole",
        }
        message = f"the API server drops {field} ({instead.get(field, 'a gate is off')})"
        if field == "taints" and self._evictions:
            return Notice("EvictionUnavailable", f"{message}, so --dra-evict can evict no pod")
        return Notice("CheckSettings", message)


def _pair(wanted: Devices, found: Sequence[Json], room: int) -> tuple[Pairs, list[Json]]:
    """Also returns the slices to delete."""

    def rank(stored: Json) -> tuple[int, int, str]:
        kept = len(devices.keys() & wire.names(stored))
        return -stored["spec"]["pool"]["generation"], -kept, stored["metadata"]["name"]

    devices = {each["name"]: each for each in wanted}
    found = sorted(found, key=rank)
    present = found[0]["spec"]["pool"]["resourceSliceCount"] if found else 0
    count = slice_count(len(devices), present, room)
    olds = [*found, *[None] * count][:count]
    groups = arrange(devices, list(map(wire.names, olds)), room)
    pairs = [
        ([devices[name] for name in names], old) for names, old in zip(groups, olds, strict=True)
    ]
    return pairs, found[count:]


def _pad(pairs: Pairs, driver: str) -> Pairs:
    """Names must be unique in the pool, so each slice keeps the number that its padding has."""
    numbers = [_padding_number(old) for _, old in pairs]
    unused = (number for number in itertools.count(1) if number not in numbers)
    return [
        (padded(devices, number or next(unused), driver), old)
        for (devices, old), number in zip(pairs, numbers, strict=True)
    ]


def _padding_number(stored: Json | None) -> int | None:
    names = (name for name in wire.names(stored) if name.startswith(PADDING))
    return next((int(name.split("-")[2]) for name in names), None)


def _is_shareable(device: Json) -> bool:
    return "allowMultipleAllocations" in device


def _moves_a_device(edits: Sequence[tuple[Devices, Json]]) -> bool:
    holders = {name: old for _, old in edits for name in wire.names(old)}
    return any(holders.get(d["name"], old) is not old for devices, old in edits for d in devices)


def _key(devices: Devices) -> str:
    return json.dumps(devices)
