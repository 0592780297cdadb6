"""Whatever happens, in whatever order, the kubelet's last list ends up equal to the truth."""

import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from fastdp.health.cordons import Cordons
from fastdp.testing import FakeTree, Kubelet

from harness import I915, Node, Uevents, until

ADDRESSES = [f"0000:0{bus}:00.0" for bus in (3, 4, 5)]
addresses = st.sampled_from(ADDRESSES)


class Machine(RuleBasedStateMachine):
    """Only `settle` waits, so the steps between two of them race with the daemon."""

    @initialize(mode=st.sampled_from(["kubelet", "watcher"]))
    def boot(self, mode):
        self.root = tempfile.TemporaryDirectory(prefix="tree")
        self.node = Node(FakeTree(Path(self.root.name)), Kubelet().__enter__())
        self.uevents = Uevents(self.node)
        self.cordons = Cordons(f"{self.root.name}/state")
        self.gpus = {address: self.node.tree.plug(address) for address in ADDRESSES[:2]}
        self.faults = {address: set() for address in ADDRESSES}
        self.flags = ["--resource", I915, "--registration", mode, "--shared-dev-num", 2]
        self.flags += ["--health-period", "10ms", "--health-hold-down", "20ms"]
        self.start_daemon()

    def start_daemon(self):
        self.daemon = self.node.start(*self.flags, under=self.uevents.inside)
        self.daemon.wait_for_log("is listening")  # and so hears uevents

    def toggle(self, address, fault):
        self.faults[address] ^= {fault}
        return fault in self.faults[address]

    @rule(address=addresses, high=st.booleans())
    def plug_or_unplug(self, address, high):
        if gpu := self.gpus.pop(address, None):
            self.node.tree.unplug(gpu)
            self.uevents.about_card("remove", gpu)
            self.faults[address] -= {"wedge", "reset", "aer"}
        else:
            card = 10 + ADDRESSES.index(address) if high else None
            self.gpus[address] = self.node.tree.plug(address, card=card)
            self.uevents.about_card("add", self.gpus[address])

    @rule(address=addresses, fault=st.sampled_from(["wedge", "reset", "aer", "bus"]))
    def fault_or_recover(self, address, fault):
        if not (gpu := self.gpus.get(address)):
            return
        if fault == "wedge":
            self.faults[address].add(fault)
            self.uevents.about_card("change", gpu, "WEDGED=rebind")
        elif fault == "reset":
            self.uevents.about_card("change", gpu, f"ERROR={self.toggle(address, fault):d}")
        elif fault == "aer":
            event = "BEGIN" if self.toggle(address, fault) else "SUCCESSFUL"
            self.uevents.send("change", gpu.sysfs, "pci", f"ERROR_EVENT={event}_RECOVERY")
        else:
            (gpu.sysfs / "config").write_bytes(b"\xff" * 64 * self.toggle(address, fault))

    @rule(address=addresses)
    def cordon_or_uncordon(self, address):
        if self.toggle(address, "cordon"):
            self.cordons.add(address, "test")
        else:
            self.cordons.remove(address)

    @rule()
    def restart_kubelet(self):
        self.node.kubelet.restart()

    @rule(number=st.sampled_from([signal.SIGTERM, signal.SIGKILL]))
    def restart_daemon(self, number):
        self.wait_for_uevents()  # the kernel does not repeat those that a daemon dies on
        self.daemon.stop(number)
        self.start_daemon()

    def wait_for_uevents(self):
        marker = self.node.tree.plug("0000:7f:00.0", card=63, driver="marker")
        record = self.node.tree.root / f"state/wedged/{marker.address}.json"
        self.uevents.about_card("change", marker, "WEDGED=rebind")
        until(record.exists)
        self.node.tree.unplug(marker)
        record.unlink()

    @rule()
    def settle(self):
        self.wait_for_uevents()
        truth = {
            f"{gpu.name}-{share}": not self.faults[address]
            for address, gpu in self.gpus.items()
            for share in (0, 1)
        }
        # A GPU that has gone may still be listed, but never as healthy.
        self.node.kubelet.wait_for(
            I915, lambda devices: devices.health == dict.fromkeys(devices.health, False) | truth
        )

    def teardown(self):
        if hasattr(self, "node"):
            try:
                self.settle()
            finally:
                self.node.close()
                self.node.kubelet.__exit__()
                self.root.cleanup()


@pytest.mark.timeout(300)  # It takes a minute on a busy machine.
def test_the_last_list_is_the_truth(uevents):
    quick = settings(
        max_examples=12,
        stateful_step_count=40,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=quick)
