"""Wires the parts together and starts their threads."""

import gc
import logging
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastdp import devscan, limits, model
from fastdp.api.registration_pb2 import PluginInfo
from fastdp.config import Config, DummyFile, KubeletConfig, Resource, Selector
from fastdp.deviceplugin.service import VERSION, DevicePlugin
from fastdp.follow import Follower
from fastdp.inventory import Inventory, Snapshot
from fastdp.journal import Journal
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.registration import AwaitWatcher, CallKubelet, Registration
from fastdp.model import Device, Error
from fastdp.sources import dummy
from fastdp.sources.gpus import Gpus
from fastdp.sources.scanner import Scanner
from fastdp.sources.selection import place
from fastdp.supervisor import Supervisor

if TYPE_CHECKING:
    from fastdp.library import Plugin

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serves the configured resources until a signal comes."""
    with Supervisor() as supervisor:
        journal = Journal()
        inventories = {resource: Inventory() for resource in config.resources}
        workers = []
        for resource, inventory in inventories.items():
            journal.follow(resource.name, inventory)
            service = DevicePlugin(
                resource.name, inventory, policy=resource.policy, grant=model.grant
            )
            workers.append((resource, inventory, _endpoint(service, config.kubelet)))
            if isinstance(resource.source, DummyFile):
                supervisor.start(
                    "dummy", _follow_dummy(resource.source, resource.shares, inventory)
                )
        selecting = {r: i for r, i in inventories.items() if isinstance(r.source, Selector)}
        if selecting:
            _check_shares(devscan.Tree(config.host.sys, config.host.dev).scan(), list(selecting))
            gpus = Gpus(config.host)
            gpus.offer(selecting)
            supervisor.start("scanner", Scanner(config.host, gpus.update))
        supervisor.start("journal", journal)
        for resource, inventory, endpoint in workers:
            if resource.on_demand:
                _start_on_demand(supervisor, resource.name, endpoint, inventory)
            else:
                supervisor.start(resource.name, endpoint)
        gc.freeze()  # or a full collection could hold up an event for milliseconds
        supervisor.wait()


def run_plugins(plugins: Sequence["Plugin"], kubelet: KubeletConfig) -> None:
    """Serves a library user's plugins until a signal comes."""
    with Supervisor() as supervisor:
        journal = supervisor.start("journal", Journal())
        endpoints = {}
        for plugin in plugins:
            inventory = Inventory()
            journal.follow(plugin.resource, inventory)
            supervisor.start("scan", _follow_plugin(plugin, inventory))
            service = DevicePlugin(
                plugin.resource,
                inventory,
                policy=plugin.policy,
                grant=model.grant,
                pre_start=plugin.pre_start,
            )
            endpoints[plugin.resource] = _endpoint(service, kubelet)
        for name, endpoint in endpoints.items():
            supervisor.start(name, endpoint)
        supervisor.wait()


def _follow_dummy(file: DummyFile, shares: int, inventory: Inventory) -> Follower:
    return Follower(lambda: [file.path], lambda: inventory.report(dummy.read(file.path, shares)))


def _follow_plugin(plugin: "Plugin", inventory: Inventory) -> Follower:
    return Follower(plugin._paths, lambda: inventory.report(plugin._scan()), plugin.rescan_period)


def _endpoint(service: DevicePlugin, kubelet: KubeletConfig) -> Endpoint:
    registration: Registration
    if kubelet.registration == "watcher":
        flag = f"--kubelet-dir {kubelet.root}"
        info = PluginInfo(type="DevicePlugin", name=service.name, supported_versions=[VERSION])
        registration = AwaitWatcher(kubelet.root, info, service.link)
    else:
        flag = f"--device-plugin-path {kubelet.device_plugin_path}"
        registration = CallKubelet(kubelet.device_plugin_path, service.name, VERSION)
    try:
        return Endpoint(service.name, [service.handler], registration, service.link)
    except Error as error:
        raise Error(f"{flag}: {error}") from None


def _start_on_demand(
    supervisor: Supervisor, name: str, endpoint: Endpoint, inventory: Inventory
) -> None:
    once = threading.Lock()

    def start(snapshot: Snapshot) -> None:
        if snapshot.devices and once.acquire(blocking=False):
            inventory.unsubscribe(start)
            supervisor.start(name, endpoint)

    inventory.subscribe(start)
    start(inventory.snapshot)


def _check_shares(cards: Sequence[devscan.Card], resources: Sequence[Resource]) -> None:
    def devices(resource: Resource) -> list[Device]:
        taken = [card for card in cards if place(card, resources) is resource]
        return [Device(card.name, numa_node=card.numa_node) for card in taken] or [Device("card0")]

    # The fullest resource first, since it decides the count that fits.
    for resource in sorted(resources, key=lambda resource: -len(devices(resource))):
        try:
            limits.check_shares(devices(resource), resource.shares)
        except Error as error:
            raise Error(f"{resource.shares_origin} {resource.shares}: {error}") from None
