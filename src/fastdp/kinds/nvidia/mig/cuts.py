"""The ways in which a GPU can be divided, given the instances that others made. Pure functions."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from fastdp.inventory.unit import Cut
from fastdp.kinds.nvidia.records import Card
from fastdp.nvml.records import Engines, Gpu, Instance, Layout, Profile, Slice
from fastdp.parsing.names import dns_label

_NONE = -1  # In place of a number that NVML has not given.


class Option(NamedTuple):
    """One profile in one place."""

    profile: Profile
    place: range

    def instance_in(self, layout: Layout) -> Instance | None:
        found = (
            i for i in layout.instances if (i.profile, i.place) == (self.profile.id, self.place)
        )
        return next(found, None)


def prefix(gpu: Gpu) -> str:
    """How the key of each of its options begins."""
    return f"MIG{gpu.uuid.removeprefix('GPU')}-"


def options(gpu: Gpu, layout: Layout) -> dict[str, Option]:
    """By a key that stays the same each time that the slice is made, as its UUID may not."""
    return {
        f"{prefix(gpu)}{profile.name}-{place.start}": Option(profile, place)
        for profile in layout.profiles
        for place in profile.places
    }


def with_ours(card: Card, layout: Layout, ours: Mapping[str, Instance]) -> Card:
    """Gives the slices that we made their keys in place of their UUIDs."""
    known, others = options(card.gpu, layout), set(layout.instances) - set(ours.values())
    slices = [each for each in card.slices if each.gpu_instance in {i.id for i in others}]
    slices += (_slice(key, known[key], instance) for key, instance in ours.items())
    gpu = card.gpu._replace(node=layout.node, mig_enabled=layout.is_enabled, slices=tuple(slices))
    return card._replace(gpu=gpu)


def with_cuts(card: Card, layout: Layout, ours: Mapping[str, Instance]) -> Card:
    """Adds each slice that fits beside the instances that are not `ours`."""
    known, others = options(card.gpu, layout), set(layout.instances) - set(ours.values())
    whole = Counter[str]()
    for option in known.values():
        whole |= _uses(option)
    left = whole.copy()
    for option in (each for each in known.values() if each.instance_in(layout) in others):
        left -= _uses(option)
    fitting = {key: option for key, option in known.items() if _uses(option) <= left}
    name, cuts = dns_label(card.gpu.uuid), dict[str, tuple[Slice | None, Cut]]()
    for rank, key in enumerate(_first_fit(fitting)):
        cut = Cut(name, rank, _uses(fitting[key]), left, is_latent=key not in ours)
        cuts[key] = _slice(key, fitting[key], ours.get(key)), cut
    # The whole stands for the GPU's health even where it never fits, as when that takes a reset.
    whole.update([] if card.gpu.switches_freely else ["resets"])
    cuts[card.gpu.uuid] = None, Cut(name, len(cuts), whole, left)
    return card._replace(cuts=cuts, memory_slices=max(o.place.stop for o in known.values()))


def _first_fit(fitting: Mapping[str, Option]) -> Iterable[str]:
    """The smallest profile first, and for each the place that is in the way of the least.

    The scheduler takes the first device that fits, and a slice never moves. Before 1.36 it tries a
    node's GPUs in no set order, so small slices still spread over them.
    """

    def rank(key: str) -> tuple[int, int, str, int]:
        profile, place = fitting[key]
        return profile.memory, profile.sevenths, profile.name, _blocks(place, fitting.values())

    return sorted(fitting, key=rank)


def _blocks(place: range, options: Collection[Option]) -> int:
    overlap = (each for each in options if each.place.start < place.stop)
    return sum(each.profile.sevenths for each in overlap if place.start < each.place.stop)


def _uses(option: Option) -> Counter[str]:
    """Places keep slices apart. Engines allow only one of a profile such as 1g.10gb+me."""
    engines = zip(Engines._fields, option.profile.engines, strict=True)
    return +Counter({**dict(engines), **{f"memory-slice-{n}": 1 for n in option.place}})


def _slice(key: str, option: Option, made: Instance | None) -> Slice:
    profile, compute = option.profile, made and made.compute_instance
    return Slice(
        uuid=key,
        number=_NONE,
        profile=profile.name,
        gpu_instance=made.id if made else _NONE,
        compute_instance=compute if isinstance(compute, int) else _NONE,
        memory=profile.memory,
        sevenths=(profile.sevenths, profile.sevenths),
        engines=profile.engines,
        place=option.place,
    )
