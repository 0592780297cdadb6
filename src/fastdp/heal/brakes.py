"""How many GPUs may be healed, on the node and across the fleet. Pure functions.

A GPU takes a turn just before each eviction or repair, and the turn counts for one window.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastdp.settings import HealConfig

_FEW = 2  # So many GPUs can fail together by chance, on a node of any size.


class Ledger(NamedTuple):
    """The fleet's record. Times are by NODE/GPU."""

    turns: Mapping[str, float] = {}
    waiting: Mapping[str, float] = {}
    pulled: str = ""  # Why all healing has stopped. Only an operator starts it again.


def on_fleet(ledger: Ledger, gpu: str, now: float, rules: HealConfig) -> tuple[Ledger, str]:
    """The new ledger, and why the GPU has no turn. Few refusals change the ledger."""
    if ledger.pulled:
        return ledger, f"the fleet's brake is pulled: {ledger.pulled}"
    turns, waiting = (_recent(times, now, rules) for times in ledger[:2])
    if gpu in turns or len(turns) < rules.fleet_limit:
        waiting.pop(gpu, None)
        return Ledger(turns | {gpu: now}, waiting), ""
    refusal = f"the fleet is at its --heal-fleet-limit of {rules.fleet_limit} in {rules.window:g}s"
    if gpu in waiting:
        return ledger, refusal
    if len(waiting) < rules.fleet_limit:
        return Ledger(turns, waiting | {gpu: now}), refusal
    why = f"{len(waiting) + 1} GPUs were waiting, which is more than --heal-fleet-limit"
    return on_fleet(Ledger(turns, {}, why), gpu, now, rules)


def on_node(turns: Mapping[str, float], gpu: str, now: float, rules: HealConfig) -> str:
    """Why the GPU has no turn."""
    turns = _recent(turns, now, rules)
    if gpu in turns or len(turns) < rules.node_limit:
        return ""
    return f"the node is at its --heal-node-limit of {rules.node_limit} in {rules.window:g}s"


def outbreak(began: float, failed: Sequence[float], total: int, rules: HealConfig) -> str:
    """Why a fault looks like one of the driver or the node. `failed` has each faulty GPU's time."""
    together = sum(abs(each - began) < rules.window for each in failed)
    if together <= max(_FEW, total / 2):
        return ""
    return f"the node's brake is pulled: {together} of its GPUs have failed together"


def _recent(times: Mapping[str, float], now: float, rules: HealConfig) -> dict[str, float]:
    return {gpu: time for gpu, time in times.items() if now - time < rules.window}
