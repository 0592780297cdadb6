"""GPUs and slices as Units."""

import os
from collections.abc import Iterator, Sequence

from fastdp.host import Host, pci
from fastdp.inventory.unit import Hardware, Part, Unit
from fastdp.kinds.nvidia.records import Access, Card, Member, is_display
from fastdp.parsing.names import dns_label
from fastdp.parsing.values import NVIDIA

_NVLINK_SCORE = 100  # One link outweighs any difference in the PCI tree.


def to_units(cards: Sequence[Card], access: Access, host: Host) -> Iterator[Unit]:
    profiles = {each.profile for card in cards for each in card.slices}
    gpus = [card.gpu for card in cards if not is_display(card.gpu)]
    uniform = len(profiles) == 1 and all(gpu.mig_enabled for gpu in gpus)
    for card in cards:
        gpu = card.gpu
        paths = tuple(f"/dev/{node}" for node in card.nodes(None))
        # A driver's container takes its whole folder along, while the GPUs work on.
        is_absent = paths and not os.path.exists(f"{access.local_dev}/{gpu.node}")
        present = not (is_absent and os.path.isdir(access.local_dev))
        hardware = Hardware(
            address=gpu.address,
            vendor=NVIDIA,
            dra_name=dns_label(gpu.uuid),
            handle=str(gpu.index_now),
            pci_path=pci.ancestry(card.devpath),
            links=_links(card, cards) if any(each.nvlinks for each in gpus) else (),
            binding=card.binding,
            defect=None if present else f"{gpu.node} is missing from {access.host_dev}",
        )
        parts = *map(Part, filter(None, [gpu.address])), *(Part.of_node(p, host) for p in paths)
        # On demand, the whole is one more cut: that of every memory slice.
        cuts = {uuid: cut for uuid, (_, cut) in card.cuts.items()}
        places = range(card.memory_slices if cuts else 0)
        yield Unit(
            key=gpu.uuid,
            name=gpu.node,
            detail=Member(card, None, uniform, access),
            nodes=paths,
            on=tuple(each.uuid for each in card.slices),  # Whoever has it whole has them all.
            occupies=_pieces(parts, places) or parts,
            hardware=hardware._replace(cut=cuts.get(gpu.uuid)),
        )
        for each in (*card.slices, *(s for s, cut in card.cuts.values() if s and cut.is_latent)):
            profile = dns_label(each.profile.replace("-", "-no-"))  # There are both +me and -me.
            on_demand = f"{hardware.dra_name}-{profile}-{each.place.start}"
            yield Unit(
                key=each.uuid,
                name=card.name(each),
                detail=Member(card, each, uniform, access),
                nodes=tuple(f"/dev/{node}" for node in card.nodes(each)[1:]),
                on=(gpu.uuid, str(gpu.address)),
                occupies=_pieces(parts, each.place or [each.uuid]),
                hardware=hardware._replace(
                    address=None,
                    dra_name=on_demand if each.place else dns_label(each.uuid),
                    handle=f"{gpu.index_now}:{each.number}",
                    cut_from=gpu.uuid,
                    cut=cuts.get(each.uuid),
                    links=(),
                ),
            )


def _pieces(parts: Sequence[Part], pieces: Sequence[int | str]) -> tuple[Part, ...]:
    return tuple(Part(part.name, str(piece)) for part in parts for piece in pieces)


def _links(card: Card, cards: Sequence[Card]) -> tuple[tuple[str, int], ...]:
    def score(other: Card) -> int:
        places = [(each.numa_node, *pci.ancestry(each.devpath)) for each in (card, other)]
        shared = next((i for i, (a, b) in enumerate(zip(*places, strict=False)) if a != b), None)
        levels = min(map(len, places)) if shared is None else shared
        return _NVLINK_SCORE * card.gpu.nvlinks.count(other.gpu.address) + 10 * min(levels, 9)

    return tuple((other.gpu.uuid, score(other)) for other in cards if other is not card)
