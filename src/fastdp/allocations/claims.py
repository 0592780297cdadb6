"""A prepared claim, and the record that it is stored as."""

import json
from typing import NamedTuple

from fastdp.inventory.terms import Holder, Share, Terms

VERSION = 1  # A release that meets a later one refuses all new claims, so add only optional fields.
MILLICORES = 1000


class Mps(NamedTuple):
    """What a claim's config asks of NVIDIA's Multi-Process Service, for one GPU."""

    percent: int | None = None
    memory: int | None = None
    multi_user: bool = False


class Allotment(NamedTuple):
    """One device of a claim. It has no paths: those are looked up whenever a spec is written."""

    request: str
    pool: str
    device: str
    admin: bool
    share_id: str | None
    millicores: int | None
    memory: int | None
    cdi_devices: tuple[str, ...] = ()
    """The device's own. They are recorded so that a repeated Prepare gives the same answer."""
    terms: Terms | None = None
    position: int | None = None
    """Among all of the claim's devices, which may be of several drivers."""
    mps: Mps | None = None


class Claim(NamedTuple):
    uid: str
    namespace: str
    name: str
    devices: tuple[Allotment, ...]
    pods: tuple[tuple[str, str], ...] = ()
    """The UID and name of each pod that it was reserved for, when we last asked."""
    mounts: frozenset[str] | None = frozenset()
    """The host paths that its spec has ever named. A running container may have an earlier one.
    None if the record does not say."""
    aliases: int = 0
    """How many extra CDI names the kubelet has been given for it."""
    pod_claim_name: str = ""
    """What its pod calls it, if it was made from a template."""

    def holders(self, driver: str) -> list[Holder]:
        return [
            Holder(
                f"{driver}/{self.uid}/{index}",
                driver,
                (each.device,),
                (),
                self.share(each),
                each.terms,
            )
            for index, each in enumerate(self.devices)
        ]

    def share(self, of: Allotment) -> Share:
        part = 0 if of.admin else (of.millicores or MILLICORES) / MILLICORES
        is_shared = bool(of.share_id)
        return Share(self.namespace, self.name, self.uid, part, of.memory, is_shared, self.pods)


def to_json(claim: Claim) -> str:
    record = {
        "version": VERSION,
        "namespace": claim.namespace,
        "name": claim.name,
        "devices": [d._asdict() | {"terms": d.terms and d.terms.encode()} for d in claim.devices],
        "pods": dict(claim.pods),
        "aliases": claim.aliases,
    }
    if claim.pod_claim_name:
        record["pod_claim_name"] = claim.pod_claim_name
    if claim.mounts is not None:
        record["mounts"] = sorted(claim.mounts)
    return json.dumps(record) + "\n"


def from_record(uid: str, record: object) -> Claim:
    """Raises ValueError if the record is damaged."""
    match record:
        case {"namespace": str(space), "name": str(name), "devices": list(devices), **more}:
            pods = _pods(more.get("pods", {}))
            mounts = frozenset(_strings(more["mounts"])) if "mounts" in more else None
            allotments, aliases = tuple(map(_allotment, devices)), _count(more.get("aliases"))
            (own_name,) = _strings([more.get("pod_claim_name", "")])
            return Claim(uid, space, name, allotments, pods, mounts, aliases or 0, own_name)
    raise ValueError(record)


def _count(record: object) -> int | None:
    if record is None or (isinstance(record, int) and 0 <= record < 100_000):
        return record
    raise ValueError(record)


def _strings(record: object) -> tuple[str, ...]:
    if not isinstance(record, list) or not all(isinstance(each, str) for each in record):
        raise ValueError(record)
    return tuple(record)


def _pods(record: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(record, dict) or not all(isinstance(name, str) for name in record.values()):
        raise ValueError(record)
    return tuple(record.items())


def _mps(record: object) -> Mps | None:
    match record:
        case None:
            return None
        case [int() | None as percent, int() | None as memory, bool(multi_user), *_]:
            return Mps(percent, memory, multi_user)
    raise ValueError(record)


def _allotment(record: object) -> Allotment:
    match record:
        case {
            "request": str(request),
            "pool": str(pool),
            "device": str(device),
            "admin": bool(admin),
            "share_id": str() | None as share_id,
            "millicores": int() | None as millicores,
            "memory": int() | None as memory,
            **more,
        }:
            cdi = _strings(more.get("cdi_devices", []))
            terms = Terms.decode(more["terms"]) if more.get("terms") else None
            later = cdi, terms, _count(more.get("position")), _mps(more.get("mps"))
            return Allotment(request, pool, device, admin, share_id, millicores, memory, *later)
    raise ValueError(record)
