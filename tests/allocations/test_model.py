"""Drives the real daemon through random pods and changes, and checks who can reach each GPU.

The model goes only by what pods get: the nodes in their replies and specs, and a variable that says
how many shares the GPU had. MODEL_SEEDS=100 runs more seeds.
"""

import contextlib
import itertools
import json
import os
import random
import signal
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

import pytest

from fastdp.observe.control import call_daemons
from fastdp.testing import Refused

from fakes import on_a_disk_that_can_hang
from harness import fetch, free_port, released, until
from pods import PodKubelet, Rival

NAMES, DRIVER = ("a.io/a", "a.io/b"), "a.io"
ADDRESSES = "0000:03:00.0", "0000:04:00.0", "0000:05:00.0"
STEPS = 25


class TwoOwners(AssertionError):
    pass


@dataclass
class Holding:
    terms: str
    part: Fraction
    nodes: set  # Those that its container has.
    bound_to: set  # The GPUs that its claim names, whose nodes it gets if it restarts.
    touched: set  # Every GPU that it has ever reached.
    started_on: set = field(default_factory=set)  # Where it was given, or has since started.


class Model:
    def __init__(self, node, api, seed, *, checks_only_owners=False):
        self.node, self.api, self.kubelet = node, api, node.kubelet
        self.random, self.checks_only_owners = random.Random(seed), checks_only_owners
        self.gpus = {address: node.tree.plug(address) for address in ADDRESSES}
        self.holdings, self.numbers, self.cordoned = {}, itertools.count(), set()
        self.uses_claims = True  # While this is false, a call about a claim would take 45 s.
        self.start(self.choose_flags())

    # The settings.

    def choose_flags(self):
        return self.random.choice([[], [], ["--dra"], ["--dra", "--share-mode"]])

    def write_config(self):
        """Each GPU goes to one of two resources, or rarely to none."""
        owners = {a: self.random.choice([*NAMES * 3, None]) for a in ADDRESSES[1:]}
        owners[ADDRESSES[0]] = self.random.choice(NAMES)
        self.wanted, resources = {}, []
        for name in sorted(set(owners.values()) - {None}):
            is_dra = "--dra" in self.flags and self.random.random() < 0.7
            shares = 1 if is_dra else self.random.choice([1, 2, 4])
            addresses = [address for address in ADDRESSES if owners[address] == name]
            self.wanted |= dict.fromkeys(addresses, (DRIVER if is_dra else name, shares))
            resources.append(
                {
                    "name": name,
                    "drm": {"addresses": addresses},
                    "shares": shares,
                    "api": "dra" if is_dra else "device-plugin",
                    "extra": {"env": {"SHARES": str(shares)}},
                }
            )
        text = f"{json.dumps({'resources': resources})}\n# {next(self.numbers)}"
        self.config.with_name("new").write_text(text)
        self.config.with_name("new").rename(self.config)

    def start(self, flags, *, edit=True):
        self.flags, self.port = flags, free_port()
        if edit:
            self.config = self.node.tree.root / f"config{next(self.numbers)}.yaml"
            self.write_config()
        settings = "--config", self.config, "--probe-port", self.port
        self.daemon = self.node.start(*flags, *self.api.flags, *settings)
        return self.daemon

    def is_ready(self):
        return fetch(self.port, "/readyz")[0] == 200

    # The steps.

    def add_pods(self):
        for _ in range(self.random.randint(1, 3)):
            self.add_pod()

    def add_pod(self):
        """Like a scheduler, it believes whatever is on offer."""
        choices = [(self.run_pod, name, each) for name in NAMES for each in self.kubelet.free(name)]
        choices += [(self.run_claim, *each) for each in self.unclaimed()]
        if choices:
            run, *arguments = self.random.choice(choices)
            return self.try_to(run, *arguments)
        return None

    def flood(self):
        """Takes all that is on offer, and gives it back."""
        pods = [self.try_to(self.run_pod, n, each) for n in NAMES for each in self.kubelet.free(n)]
        pods += [self.try_to(self.run_claim, *each) for each in self.unclaimed()]
        for name in filter(None, pods):
            self.end(name)

    def end_a_pod(self):
        if names := [n for n, h in self.holdings.items() if self.uses_claims or not h.bound_to]:
            self.end(self.random.choice(sorted(names)))

    def edit(self):
        def outcomes():
            return self.daemon.log.count("applied") + self.daemon.log.count("last good state")

        before = outcomes()
        self.write_config()
        self.flood()
        until(lambda: outcomes() > before)

    def update(self):
        old = self.daemon
        if self.random.random() < 0.3:
            self.start(self.flags, edit=False)
        else:
            self.start(self.choose_flags())
        until(lambda: self.flood() or self.is_ready(), period=0.02)
        self.add_pod()
        old.stop()

    def crash(self):
        self.add_pod()  # The daemon dies before it can have stored this one.
        self.daemon.stop(signal.SIGKILL)
        if self.random.random() < 0.3:
            self.swap_numbers()
        self.start(self.choose_flags())
        until(self.is_ready)

    def restart_the_kubelet(self):
        self.kubelet.restart()
        self.api.wipe()
        if self.random.random() < 0.5:
            self.edit()
        until(self.is_ready)
        self.flood()
        self.check_holders_are_listed()
        self.kubelet.is_settled = True

    def swap_numbers(self):
        """A driver reload binds the GPUs in another order."""
        for gpu in self.gpus.values():
            self.node.tree.unplug(gpu)
        order = self.random.sample(ADDRESSES, len(ADDRESSES))
        self.gpus = {address: self.node.tree.plug(address) for address in order}
        for holding in self.holdings.values():
            holding.touched |= self.reach(holding)

    def renumber(self):
        self.swap_numbers()
        until(lambda: all(d["healthy"] or self.cordoned for d in self.status()["devices"]))

    def cordon(self):
        address = self.random.choice(ADDRESSES)
        self.cordoned ^= {address}
        file = self.node.touch(f"/state/cordon-v1/{address}")
        if address not in self.cordoned:
            file.unlink()
        list(
            call_daemons(str(self.node.tree.root / "state"), "reach", address)
        )  # It reads them now.

    def restart_containers(self):
        """A container may fail to start. If it does start, its GPU must be its to use."""
        started = {}
        for name, holding in self.holdings.items():
            if holding.bound_to:
                until(lambda n=name, h=holding: self.reach_of(self.nodes_in_spec(n)) <= h.bound_to)
                started[name] = replace(holding, nodes=set())
                continue
            with contextlib.suppress(Refused):
                self.kubelet.start_container(name)
                (address,) = self.reach(holding)
                assert holding.nodes == set(self.gpus[address].nodes)
                assert address in holding.started_on or address not in self.cordoned
                holding.started_on.add(address)
                started[name] = holding
        for name, holding in started.items():
            self.check_one_owner(name, holding, {n: h for n, h in started.items() if n != name})

    def hang_the_disk(self):
        with self.marked("/state.hang"):
            self.carry_on(uses_claims=False)

    def fill_the_disk(self):
        with self.marked("/state.fail"):
            self.carry_on(self.crash)

    def stop_the_api_server(self):
        self.api.down = True
        self.carry_on(uses_claims=False)
        self.api.down = False
        self.api.touch()

    def meet_a_rival(self):
        for name in sorted({name for name, _ in self.wanted.values()} - {DRIVER})[:1]:
            rival = Rival(self.kubelet.device_plugin_path, name)
            self.kubelet.wait_for(name)
            rival.stop()
            until(lambda name=name: "theirs" not in self.kubelet.healthy(name))
            self.rest()

    @contextlib.contextmanager
    def marked(self, path):
        marker = self.node.touch(path)
        yield
        marker.unlink()

    def carry_on(self, *more, uses_claims=True):
        self.uses_claims = uses_claims
        steps = [self.add_pods, self.edit, self.end_a_pod, self.renumber, self.cordon, *more]
        for step in self.random.sample(steps, 3):
            print(" ", step.__name__, self.wanted, self.holdings)
            step()
            self.flood()
            self.restart_containers()
        self.uses_claims = True

    def rest(self):
        if not self.checks_only_owners:
            until(self.offers_all_free_hardware)

    # Pods.

    def try_to(self, run, *arguments):
        name = f"pod{next(self.numbers)}"
        try:
            holding = run(name, *arguments)
        except Refused:
            return None
        self.check_one_owner(name, holding, self.holdings)
        holding.started_on = self.reach(holding)
        self.holdings[name], holding.touched = holding, self.reach(holding)
        return name

    def run_pod(self, name, resource, each):
        containers = self.random.choice([["main"], ["main"], ["init"], ["init", "main"]])
        pod = self.kubelet.run(name, resource, each, containers=containers)
        reply = pod.containers[containers[-1]].reply
        nodes = {Path(node.host_path) for node in reply.nodes}
        return Holding(resource, Fraction(1, int(reply.env["SHARES"])), nodes, set(), set())

    def run_claim(self, name, device, is_shared):
        share = {"shareID": name, "consumedCapacity": {"millicores": "500"}} if is_shared else {}
        self.kubelet.run_claim(
            name, self.api.allocate(name, device, driver=DRIVER, **share), DRIVER
        )
        address = next(each for each in ADDRESSES if device == dra_name(each))
        return Holding(
            DRIVER, Fraction(1, 1 + is_shared), self.nodes_in_spec(name), {address}, set()
        )

    def nodes_in_spec(self, name):
        for spec in self.node.tree.root.glob(f"cdi/fastdp-claim-*_{name}-uid.json"):
            with contextlib.suppress(FileNotFoundError):  # Its GPU has just gone.
                edits = json.loads(spec.read_text())["devices"][0]["containerEdits"]
                return {Path(each["hostPath"]) for each in edits["deviceNodes"]}
        return set()

    def unclaimed(self):
        """The scheduler counts only shares against a shareable device, as 1.34's does."""
        for name, device in self.api.devices().items() if self.uses_claims else ():
            claims = [h for h in self.holdings.values() if name in map(dra_name, h.bound_to)]
            is_shared = "allowMultipleAllocations" in device
            used = sum(h.part for h in claims if h.part < 1) if is_shared else len(claims)
            if used < 1 and not device.get("taints"):
                yield name, is_shared

    def end(self, name):
        """Every pod must be able to end."""
        until(lambda: self.try_to_end(name))
        del self.holdings[name]

    def try_to_end(self, name):
        with contextlib.suppress(Refused):
            self.kubelet.end(name)
            return True
        return False

    def reach(self, holding):
        return self.reach_of(holding.nodes) | holding.bound_to

    def reach_of(self, nodes):
        return {address for address, gpu in self.gpus.items() if nodes & set(gpu.nodes)}

    # The checks.

    def check_one_owner(self, name, new, holdings):
        for address in self.reach(new):
            others = {n: h for n, h in holdings.items() if address in self.reach(h)}
            are_alike = all((h.terms, h.part) == (new.terms, new.part) for h in others.values())
            if not are_alike or new.part * (1 + len(others)) > 1:
                raise TwoOwners(f"{name} got {new.part} of {address}, beside {others}")

    def check_holders_are_listed(self):
        if not self.checks_only_owners:
            until(lambda: all(map(self.kubelet.is_listed, self.kubelet.running())))

    def check_holders_are_shown(self):
        def shown():
            state = self.status()
            held = [*state["devices"], *state["other_holders"]]
            return {pod["pod"] for device in held for pod in device["pods"]}

        # The kubelet never names a pod that has only init containers.
        names = {
            pod.uid if list(pod.containers) == ["init"] else pod.name
            for pod in self.kubelet.running()
        }
        if not self.checks_only_owners:
            until(lambda: shown() == names, period=0.05)

    def offers_all_free_hardware(self):
        held = {each for holding in self.holdings.values() for each in holding.touched}
        published = {name for name, each in self.api.devices().items() if not each.get("taints")}
        for address in set(ADDRESSES) - held:
            card = self.gpus[address].name
            offered = {
                name: len([each for each in self.kubelet.healthy(name) if each.startswith(card)])
                for name in NAMES
            } | {DRIVER: int(dra_name(address) in published)}
            is_wanted = address in self.wanted and address not in self.cordoned
            wanted = dict([self.wanted[address]]) if is_wanted else {}
            if {name: count for name, count in offered.items() if count} != wanted:
                return False
        return True

    def status(self):
        return until(lambda: next(call_daemons(str(self.node.tree.root / "state"), "status"), None))

    def run(self):
        steps = [self.add_pods] * 5 + [self.edit] * 3 + [self.end_a_pod, self.update] * 2
        steps += [self.crash, self.restart_the_kubelet, self.renumber, self.cordon, self.rest]
        if not self.checks_only_owners:
            steps += [self.hang_the_disk, self.fill_the_disk, self.stop_the_api_server]
            steps += [self.meet_a_rival]
        until(self.is_ready)
        for step in self.random.choices(steps, k=STEPS):
            print(step.__name__, self.flags, self.wanted, self.holdings)
            step()
            self.flood()
            self.check_holders_are_listed()
            self.check_holders_are_shown()
            if not self.checks_only_owners:
                self.restart_containers()
        self.rest()
        for name in list(self.holdings):
            self.end(name)
        self.rest()


def dra_name(address):
    return f"{address.replace(':', '-').replace('.', '-')}-0x56a0"


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", 4))))
def test_no_gpu_has_two_owners_and_no_holder_is_lost(node, api, seed):
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    Model(node, api, seed).run()


def test_the_last_release_gives_a_gpu_to_two_pods(node, api):
    """This shows that the model can fail."""
    node.command = released()
    with pytest.raises(TwoOwners):
        Model(node, api, 0, checks_only_owners=True).run()
