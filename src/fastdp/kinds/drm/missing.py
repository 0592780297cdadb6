"""Why a selector finds no card."""

import os
from collections.abc import Iterator, Sequence

from fastdp.host import Host, pci
from fastdp.host.devscan import Card
from fastdp.inventory.unit import UnusableDevice
from fastdp.kinds.drm.selection import Selector, matches
from fastdp.parsing import values


def explain(selector: Selector, cards: Sequence[Card], host: Host) -> Iterator[str]:
    have_cards = {card.address for card in cards}
    for address in sorted((selector.addresses or frozenset()) - have_cards):
        yield f"there is no card at {address}"
    if any(matches(card, selector) for card in cards):
        for each in sorted((selector.device_ids or set()) - {c.gpu.device_id for c in cards}):
            yield f"no card has the device ID 0x{each:04x}"
        return
    yield f"no card has {_criteria(selector)}" if cards else f"{host.sys}/class/drm has no card"
    for card in cards:
        is_vendors = card.vendor is not None and card.vendor == selector.vendor
        if is_vendors and selector.driver not in (None, card.driver):
            yield f"{card.name} ({card.address}) has the driver {card.driver}"
    for address, vendor, _, _, driver, *_ in pci.gpus(host.sys):
        if address not in have_cards and selector.vendor in (None, vendor):
            reason = pci.describe_unusable(address, driver)
            # Intel's accelerators are often not GPUs, so only AMD's are sure to be missed.
            yield (
                UnusableDevice(reason)
                if vendor == values.AMD and not pci.is_vfio(driver)
                else reason
            )
    if os.path.exists(f"{host.dev}/dxg"):
        yield "under WSL a GPU is /dev/dxg, which must be offered by path (see examples/wsl.yaml)"


def _criteria(selector: Selector) -> str:
    ids, addresses = selector.device_ids, selector.addresses
    criteria = [
        selector.driver and f"the driver {selector.driver}",
        selector.vendor and f"the vendor 0x{selector.vendor:04x}",
        ids is not None and f"a device ID in [{', '.join(f'0x{i:04x}' for i in sorted(ids))}]",
        addresses is not None and f"an address in [{', '.join(sorted(addresses))}]",
        selector.sriov and f"the SR-IOV role {selector.sriov}",
        selector.mode is not None
        and (f"the partition mode {selector.mode}" if selector.mode else "no partition mode"),
    ]
    return " and ".join(each for each in criteria if isinstance(each, str))
