"""Which GPUs and slices a resource asks for, under which name and IDs. Pure functions."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastdp.inventory.unit import Skip
from fastdp.kinds.nvidia.options import Options, Sharing, given
from fastdp.kinds.nvidia.records import Member, is_display
from fastdp.model import Error
from fastdp.parsing import values
from fastdp.settings import Defaults

if TYPE_CHECKING:
    from fastdp.parsing.document import Value

MAX_REPLICAS = 50_000  # The IDs of one GPU then still fit in a list for the kubelet.
MAX_MPS_CLIENTS = 48

_UUID = r"(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_MAY_NOT_SEE = (
    "it is in MIG mode, and NVML may not show its slices: run fastdp privileged, or with SYS_ADMIN "
    "and NVIDIA_MIG_MONITOR_DEVICES=all, which NVIDIA's toolkit ignores from 1.18 to 1.20.0"
)


class Selector(NamedTuple):
    """Asks for the GPUs that meet every criterion given, and for their slices."""

    uuids: frozenset[str] | None = None
    indexes: frozenset[str] | None = None
    addresses: frozenset[str] | None = None
    products: frozenset[str] | None = None
    exclude: frozenset[str | int] = frozenset()  # UUIDs, indexes, addresses and device IDs.


class Request(NamedTuple):
    """The source of a configured resource, and of each resource that it expands to."""

    selector: Selector
    options: Options
    name: str = ""  # The configured resource's, once it has been expanded.


def request(selector: Selector, flags: Mapping[str, str]) -> Request:
    return Request(selector, Options(**given(flags)))


def parse(value: "Value") -> Selector:
    fields = value.fields("uuids", "indexes", "addresses", "products", "exclude")

    def read(key: str, parse: Callable[[str], str]) -> frozenset[str] | None:
        """A list that is there but empty selects nothing, rather than everything."""
        return fields.written[key].read_set(parse) if key in fields.written else None

    products = frozenset(item.read(_product) for item in fields.items("products"))
    return Selector(
        read("uuids", _uuid),
        read("indexes", _index),
        read("addresses", values.address),
        products if "products" in fields.written else None,
        exclude.read_set(_any_name) if (exclude := fields.get("exclude")) else frozenset(),
    )


def _any_name(text: str) -> str | int:
    """A device ID has four digits."""
    is_ours = re.fullmatch(r"(?i:GPU|MIG)-.*|[0-9]{1,3}(:[0-9]{1,3})?", text)
    return index_or_uuid(text) if is_ours else values.address_or_id(text)


def _uuid(text: str) -> str:
    if not re.fullmatch(_UUID, text, re.IGNORECASE):
        raise Error(f"{text[:80]!r}: expected a UUID as `nvidia-smi -L` prints it")
    return text[:3].upper() + text[3:].lower()


def _index(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,4}(:[0-9]{1,4})?", text):
        raise Error(f"{text[:80]!r}: expected an index like 0, or 0:1 for a MIG slice")
    return ":".join(str(int(number)) for number in text.split(":"))


def index_or_uuid(text: str) -> str:
    return _index(text) if text[:1].isdigit() else _uuid(text)


def _product(text: str) -> str:
    """A node label has dashes where the product's name has spaces."""
    return " ".join(text.lower().replace("-", " ").split())


def matches(member: Member, selector: Selector) -> bool:
    gpu = member.gpu

    def has(wanted: frozenset[str] | None, *names: str | None) -> bool:
        return wanted is None or not wanted.isdisjoint(names)

    product = f" {_product(gpu.product)} "  # With the spaces, A10 does not select an A100.
    return (
        has(selector.uuids, gpu.uuid, member.uuid)
        and has(selector.indexes, str(member.card.number), member.position)
        and has(selector.addresses, gpu.address)
        and (
            selector.products is None
            or any(fnmatch.fnmatchcase(product, f"* {each} *") for each in selector.products)
        )
    )


def absent(selector: Selector, members: Sequence[Member]) -> list[str]:
    """Each value in the selector that no GPU or slice has."""
    return [
        f"no GPU matches {value!r} in {key}"
        for key, wanted in selector._asdict().items()
        for value in (sorted(wanted or ()) if key != "exclude" else ())
        if not any(matches(member, Selector(**{key: frozenset([value])})) for member in members)
    ]


def names(member: Member) -> set[str | int | None]:
    """All by which a setting can mean it."""
    return {*_known_as(member), member.gpu.address, member.gpu.device_id}


def objection(member: Member, request: Request, defaults: Defaults) -> Skip | None:
    """Why a GPU or slice that matches is still not offered."""
    gpu, selector, strategy = member.gpu, request.selector, request.options.mig_strategy
    if selector.exclude & names(member):
        return Skip(f"excluded from {request.name}")
    if reason := defaults.objection(gpu.device_id or 0):
        return Skip(reason)
    is_named = selector.uuids or selector.indexes or selector.addresses or selector.products
    if is_display(gpu) and not is_named:
        return Skip("it is a DGX's display GPU, and no resource names it")
    if member.is_on_demand and (strategy != "dynamic" or member.uuid not in member.card.cuts):
        return Skip("it was made on demand, and goes when its claim ends")
    if strategy == "dynamic" and member.card.cuts and not member.slice:
        return None
    if strategy == "none":
        return Skip("--mig-strategy is none") if member.slice else None
    if member.slice and strategy == "single" and not member.uniform:
        reason = "--mig-strategy single needs every GPU in MIG mode, with slices of one profile"
        return Skip(reason, reserved=True, warn=True)
    if member.slice or not member.card.stays_divided:
        return None
    if gpu.slices:
        return Skip("it is divided into MIG slices")
    if gpu.slices is None:
        return Skip(_MAY_NOT_SEE, reserved=True, warn=True)
    return Skip("it is in MIG mode, and NVML shows no slice", reserved=True, warn=True)


def against_mps(member: Member, request: Request) -> str | None:
    """Why MPS cannot share it, although a sharing entry says to."""
    if not (request.options.uses_mps and (entry := sharing(member, request))):
        return None
    if member.card.stays_divided or not member.gpu.address:
        return "MPS can share only a discrete GPU that is not in MIG mode"
    if entry.replicas > 16 and (member.gpu.capability or (7, 0)) < (7, 0):
        return "before Volta, MPS takes at most 16 replicas"
    return None


def unshared_name(member: Member, request: Request) -> str:
    """The member's resource, unless a sharing entry renames it."""
    if not member.slice or request.options.mig_strategy not in ("mixed", "dynamic"):
        return request.name
    stem = request.name[:-3] if request.name.endswith("/gpu") else f"{request.name}-"
    return f"{stem}mig-{member.slice.profile.replace('+', '.')}"


def sharing(member: Member, request: Request) -> Sharing | None:
    """The first entry that covers the member. Counts must have gone through `pin_counts`."""
    name, known_as = unshared_name(member, request), _known_as(member)
    for entry in request.options.sharing:
        listed = isinstance(entry.devices, frozenset) and entry.devices & known_as
        if entry.name == name and (entry.devices is None or listed):
            return entry
    return None


def _known_as(member: Member) -> set[str]:
    return {member.uuid, member.position, member.gpu.uuid, str(member.card.number)}


def unmatched(entry: Sharing, members: Sequence[Member]) -> list[str]:
    """What a sharing entry asks for in vain, given the members of the resource that it names."""
    subject = f"the sharing entry for {entry.name}"
    if not members or entry.devices == frozenset():
        return [f"{subject} matches no GPU"]
    if entry.asked > len(members):
        return [f"{subject} asks for {entry.asked} devices, and finds {len(members)}"]
    listed = entry.devices if isinstance(entry.devices, frozenset) else frozenset()
    missing = listed.difference(*map(_known_as, members))
    return [f"no GPU matches {value!r} in {subject}" for value in sorted(missing)]


def resource_name(member: Member, request: Request) -> str:
    entry = sharing(member, request)
    return entry.rename if entry else unshared_name(member, request)


def pin_counts(request: Request, offered: Sequence[Member], earlier: object) -> Request:
    """Replaces each `devices: N` with the UUIDs of that resource's first N members.

    A GPU that the earlier request counted keeps its place, or the next one would become shared.
    """
    before = earlier.options.sharing if isinstance(earlier, Request) else ()
    had = {e.name: e.devices for e in before if e.asked and isinstance(e.devices, frozenset)}

    def pinned(entry: Sharing) -> Sharing:
        if not isinstance(entry.devices, int):
            return entry
        uuids = [each.uuid for each in offered if unshared_name(each, request) == entry.name]
        gone = had.get(entry.name, frozenset()) - {each.gpu.uuid for each in offered}
        uuids[:0] = sorted(each for each in gone if each.startswith("GPU"))
        return entry._replace(devices=frozenset(uuids[: entry.devices]), asked=entry.devices)

    entries = tuple(map(pinned, request.options.sharing))
    return request._replace(options=request.options._replace(sharing=entries))
