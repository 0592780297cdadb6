"""A node with `--mig-strategy=dynamic`, and a model of the scheduler's first fit."""

from collections import Counter

from harness import Queried, until
from nvidia_node import SERVE, injected

DRIVER = "gpu.nvidia.com"
DYNAMIC = "--mig-strategy=dynamic"


def name(gpu, profile=None, start=None):
    """That of the DRA device."""
    cut = f"-{profile.replace('.', '-').replace('+', '-')}-{start}" if profile else ""
    return gpu.uuid.lower() + cut


def counts(counters):
    return Counter({key: int(each["value"]) for key, each in counters.items()})


class Scheduler:
    """It tries each pool's devices in their order, and takes the first whose counters are left."""

    def __init__(self, slices):
        self.left, self.devices = {}, {}
        for spec in sorted(
            (each["spec"] for each in slices), key=lambda spec: spec["pool"]["name"]
        ):
            pool = spec["pool"]["name"]
            for counter_set in spec.get("sharedCounters", ()):
                self.left[pool] = counts(counter_set["counters"])
            for device in (d for d in spec.get("devices", ()) if "consumesCounters" in d):
                profile = device["attributes"]["profile"]["string"]
                uses = counts(device["consumesCounters"][0]["counters"])
                self.devices[device["name"]] = pool, profile, uses

    def take(self, profile, order=None):
        """An empty profile is a whole GPU. `order` sorts the pools."""
        fitting = [
            device
            for device, (pool, its, uses) in self.devices.items()
            if its == profile and uses <= self.left[pool]
        ]
        if order:
            fitting.sort(key=lambda device: order.index(self.devices[device][0]))
        return self.hold(fitting[0]) if fitting else None

    def hold(self, device):
        pool, _, uses = self.devices[device]
        self.left[pool].subtract(uses)
        return device

    def release(self, device):
        pool, _, uses = self.devices[device]
        self.left[pool].update(uses)


class MigNode:
    def __init__(self, node, api, driver):
        self.node, self.api, self.nvidia = node, api, driver
        self.flags = *SERVE, "--dra", "--host-root", driver.root, *api.flags
        self.fuse = driver.folder / "fuse"
        driver.show_capabilities()

    def start(self, *flags):
        self.daemon = Queried(self.node, *self.flags, *flags).daemon
        self.plugin = self.node.driver_of(self.daemon, DRIVER)
        return self.daemon

    def allocate(self, claim, device, **result):
        return self.api.allocate(claim, device, driver=DRIVER, pool=f"n1/{device[:40]}", **result)

    def prepare(self, claim, device, **result):
        """Returns the claim."""
        claim = self.allocate(claim, device, **result)
        self.container(claim)
        return claim

    def refusal(self, claim, device, **result):
        claim = self.allocate(claim, device, **result)
        return self.plugin.prepare(claim)[claim.uid].error

    def container(self, claim):
        """What one with the claim gets, once the kubelet has prepared it."""
        outcome = self.plugin.prepare(claim)[claim.uid]
        assert not outcome.error, outcome.error
        return injected(self.node, [n for each in outcome.devices for n in each["cdi_devices"]])

    def unprepare(self, *claims):
        assert not any(each.error for each in self.plugin.unprepare(*claims).values())

    def offers(self, condition):
        """Waits until the names of the published devices meet the condition."""
        until(lambda: condition(self.api.devices().keys()))

    def reboot(self, boot):
        self.daemon.stop(9)
        self.nvidia.forget()
        self.node.touch("/proc/sys/kernel/random/boot_id").write_text(f"boot-{boot}\n")
        for spec in self.node.tree.root.glob("cdi/*"):
            spec.unlink()
