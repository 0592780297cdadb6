"""Keeps a driver's ResourceSlices true, and writes nothing while they are."""

import json
import logging
from collections.abc import Callable, Sequence

from fastdp.cluster.api import Json
from fastdp.dra.describe import Style, describe
from fastdp.dra.pool import Pool
from fastdp.dra.resourceapi import GROUP, ResourceApi
from fastdp.sources.facts import Facts

log = logging.getLogger(__name__)

_PER_SLICE = 64  # the limit once any device has a taint

Devices = list[Json]


class Publisher:
    def __init__(self, api: ResourceApi, node: str, pool: Pool, facts: Facts, style: Style) -> None:
        self._api, self._node, self._pool, self._facts = api, node, pool, facts
        self._style = style
        self._selector = f"spec.nodeName={node},spec.driver={style.driver}"
        self._dropped: set[str] = set()  # fields behind feature gates that are off
        self._stored: dict[str, Devices] = {}  # what the server made of what we sent

    def watch(self, changed: Callable[[], object]) -> None:
        """Until the server ends the watch. The kubelet deletes our slices whenever it starts."""
        with self._api.version() as version:
            for _ in self._api.api.watch(_path(version), fieldSelector=self._selector):
                changed()

    def sync(self) -> None:
        with self._api.version() as version:
            dropped = None
            while dropped != self._dropped:  # learning of one changes what there is to publish
                dropped = set(self._dropped)
                self._sync(version)

    def _wanted(self) -> list[Devices]:
        shareable = self._style.shareable and "allowMultipleAllocations" not in self._dropped
        style = self._style._replace(shareable=shareable)
        devices = [
            describe(name, entry, self._facts, style)
            for name, entry in sorted(self._pool.entries().items(), key=lambda item: item[0])
            if not (entry.faults and "taints" in self._dropped)
        ]
        # Of two shareable devices in one slice, the scheduler of 1.34 never uses the second.
        shared = [[each] for each in devices if "allowMultipleAllocations" in each]
        rest = [each for each in devices if "allowMultipleAllocations" not in each]
        return shared + [rest[at : at + _PER_SLICE] for at in range(0, len(rest), _PER_SLICE)]

    def _sync(self, version: str) -> None:
        api, wanted = self._api.api, self._wanted()
        self._stored = {key: self._stored[key] for key in map(_key, wanted) if key in self._stored}
        found = api.get(_path(version), fieldSelector=self._selector)["items"]
        pairs, spare = _pair(wanted, found)
        generation = max((each["spec"]["pool"]["generation"] for each in found), default=0)
        pool = {"name": self._node, "generation": generation, "resourceSliceCount": len(wanted)}
        outdated = [
            (devices, old)
            for devices, old in pairs
            if not old
            or old["spec"]["pool"] != pool
            or _devices(old) != self._stored.get(_key(devices), devices)
        ]
        # The scheduler trusts a pool whose slices agree, so all but a lone edit need a generation.
        if (
            spare
            or outdated[1:]
            or any(not old or old["spec"]["pool"] != pool for _, old in outdated)
        ):
            outdated, pool["generation"] = pairs, generation + 1
        owner = api.get(f"/api/v1/nodes/{self._node}")["metadata"]["uid"] if outdated else ""
        for devices, old in outdated:
            body = self._slice(version, devices, pool, owner, old)
            path = _path(version, old)
            if self._learn(devices, _devices(api.send("PUT" if old else "POST", path, body))):
                return
        for old in spare:
            api.send("DELETE", _path(version, old))
        if outdated or spare:
            count = sum(map(len, wanted))
            log.info(
                "%s: published %d devices in %d slices", self._style.driver, count, len(wanted)
            )

    def _slice(
        self, version: str, devices: Devices, pool: Json, owner: str, old: Json | None
    ) -> Json:
        if version == "v1beta1":
            devices = [{"name": d["name"], "basic": _without(d, "name")} for d in devices]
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
        for field in sorted(news):
            instead = {
                "taints": "no DRADeviceTaints: unhealthy devices are withdrawn instead",
                "allowMultipleAllocations": "no DRAConsumableCapacity: GPUs are offered whole",
            }
            log.warning("the API server drops %s (%s)", field, instead.get(field, "a gate is off"))
        self._dropped |= news
        return bool(news)


def _pair(
    wanted: Sequence[Devices], found: Sequence[Json]
) -> tuple[list[tuple[Devices, Json | None]], list[Json]]:
    """Gives each wanted slice the one that starts with its first device, or else a spare one."""
    spare = sorted(found, key=lambda each: each["metadata"]["name"])
    by_first = {next((d["name"] for d in _devices(each)), None): each for each in reversed(spare)}
    matches = [by_first.get(devices[0]["name"]) for devices in wanted]
    taken = {id(each) for each in matches}
    spare = [each for each in spare if id(each) not in taken]
    olds = [each or (spare.pop() if spare else None) for each in matches]
    return list(zip(wanted, olds, strict=True)), spare


def _devices(stored: Json) -> Devices:
    """In v1's shape, and without what the server fills in."""
    devices = [
        _without(d, "basic") | d.get("basic", {}) for d in stored["spec"].get("devices") or ()
    ]
    for device in devices:
        if "taints" in device:
            device["taints"] = [_without(taint, "timeAdded") for taint in device["taints"]]
    return devices


def _without(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}


def _key(devices: Devices) -> str:
    return json.dumps(devices)


def _path(version: str, existing: Json | None = None) -> str:
    path = f"/apis/{GROUP}/{version}/resourceslices"
    return f"{path}/{existing['metadata']['name']}" if existing else path
