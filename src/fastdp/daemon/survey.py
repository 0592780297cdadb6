"""What the daemon would do with each device, for the commands. It starts no thread."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

from fastdp.daemon.plan import Observed, plan, validate
from fastdp.daemon.sources import Kinds
from fastdp.inventory.placement import Found
from fastdp.inventory.scan import Scan
from fastdp.inventory.snapshot import Snapshot
from fastdp.runtime.logs import WarnOnce
from fastdp.settings import Config, Resource

log = logging.getLogger(__name__)


def survey(config: Config) -> Snapshot:
    resources = config.resources
    if config.files:
        from fastdp.config import load

        resources = load.resources(
            load.read(config), config, partial(_matches, config, WarnOnce(log))
        )
    # Cards are shown even if no resource asks for any, since that is what people look for first.
    batches = Kinds(config).batches(resources, also=["drm"])
    return try_out([(kind, kind.scan(batch)) for kind, batch in batches], resources)


def try_out(found: Found, resources: Sequence[Resource]) -> Snapshot:
    """Raises Error if the daemon would refuse them."""
    validate(found, resources)
    return plan(Observed(resources, [Scan(kind, tuple(units)) for kind, units in found]))


def _matches(config: Config, unseen: WarnOnce, selector: Mapping[str, str]) -> bool:
    """Goes by the labels that a daemon on this node last saw."""
    from fastdp.cluster.node import stored_labels
    from fastdp.config import load

    if (labels := stored_labels(config.state_dir)) is None:
        unseen.warn("no daemon has seen this node's labels, so it counts as having none")
    return bool(load.matches(labels, selector))
