"""What the daemon would do with each device, for the commands. It starts no thread."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from fastdp.daemon.plan import expand, place_checked
from fastdp.daemon.sources import Kinds
from fastdp.inventory.kind import Kind
from fastdp.inventory.placement import Placement
from fastdp.settings import Config, Resource

log = logging.getLogger(__name__)


class Survey(NamedTuple):
    resources: dict[Resource, Kind]
    placement: Placement


def survey(config: Config) -> Survey:
    resources = config.resources
    if config.files:
        from fastdp.config import load

        resources = load.resources(load.read(config), config, partial(_matches, config))
    # Cards are shown even if no resource asks for any, since that is what people look for first.
    kinds = Kinds(config)
    batches = kinds.batches(resources, also=["drm"])
    found = [(kind, kind.scan(batch)) for kind, batch in batches]
    offered = expand(found, resources)
    placement = place_checked(found, offered, config)
    return Survey({each: kinds[each.kind] for each in offered}, placement)


def _matches(config: Config, selector: Mapping[str, str]) -> bool:
    """Goes by the labels that a daemon on this node last saw."""
    from fastdp.cluster.node import stored_labels

    if (labels := stored_labels(config.state_dir)) is None:
        log.warning("no daemon has seen this node's labels, so %s counts as unmet", dict(selector))
    return selector.items() <= (labels or {}).items()
