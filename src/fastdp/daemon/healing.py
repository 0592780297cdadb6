"""Wires `--heal`. The default daemon never imports this."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING

from fastdp.cluster.api import Api
from fastdp.cluster.events import Event
from fastdp.cluster.pods import Pods
from fastdp.daemon.core import Core
from fastdp.heal.desk import Desk
from fastdp.heal.drainer import Drainer
from fastdp.heal.fleet import Fleet
from fastdp.heal.healer import Healer
from fastdp.heal.mover import Mover
from fastdp.heal.repairs import Workshop
from fastdp.heal.scheduler import Scheduler
from fastdp.heal.senses import Node, Parts
from fastdp.heal.store import Store
from fastdp.heal.story import Story
from fastdp.heal.turns import Turns
from fastdp.host import boot_id
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Holder

if TYPE_CHECKING:
    from fastdp.dra.driver import Driver


def wire(
    core: Core, record: Callable[[Event], object], drivers: Callable[[], Sequence["Driver"]]
) -> tuple[Healer, Desk]:
    """Stored quarantines hold from here on, so call it before anything is offered."""

    def of(item: Item) -> Iterable["Driver"]:
        return (each for each in drivers() if each.name == item.terms.plugin)

    def is_withdrawn(item: Item) -> bool:
        return all(each.shows_fault(item) for each in of(item))

    def turned_away(item: Item) -> list[Holder]:
        return [holder for each in of(item) for holder in each.turned_away(item)]

    def let_go(ids: Set[tuple[str, str]]) -> Snapshot:
        if not rules.dry_run:
            core.reconciler.observe(leaving=ids)
        return core.snapshot()

    config, rules, name = core.config, core.config.heal, core.config.cluster.node
    connect, drainer = partial(Api, config.cluster.kubeconfig), None
    api = connect() if rules.uses_api else None
    if api and "evict" in rules.means:
        mover = Mover(Pods(connect(), name), config.check_period)
        drainer = Drainer(mover, Scheduler(api, name, is_withdrawn).avoids, turned_away, let_go)
    node = Node(
        core.snapshot,
        core.refreshed,
        lambda snapshot: {gpu.key for gpu in core.roster.missing(snapshot)},
        core.servers.defers,
        partial(core.reconciler.set_faults, "heal"),
    )
    fleet = Fleet(api, name, rules) if api and rules.lease else None
    turns = Turns(rules, config.check_period, fleet, core.notices)
    store = Store(config.state_dir, boot_id(config.host))
    parts = Parts(node, store, turns, Workshop(config.state_dir, config.host), drainer)
    healer = Healer(config, parts, story := Story(record), core.notices)
    core.reconciler.follow_devices(healer.wake)
    return healer, Desk(rules, healer, parts, story)
