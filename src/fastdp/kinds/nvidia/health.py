"""What the driver's answers mean for a GPU. Pure functions."""

from collections.abc import Iterator

from fastdp.inventory.verdicts import Finding, Readings
from fastdp.nvml.records import Fabric, Failure, Gpu, Health
from fastdp.settings import HealthConfig

_RECOVERY = {  # By the action that the driver asks for.
    1: Finding("the driver asks for a reset of the GPU", "reset"),
    2: Finding("the driver asks for a reboot of the node", "reboot"),
    3: Finding("the driver asks for its peer-to-peer traffic to be drained"),
    4: Finding("the driver asks for the GPU to be drained and reset", "reset", loses_work=False),
    6: Finding("the driver asks for a reset of its bus", "bus-reset"),
    7: Finding("the driver asks for a reboot of the system", "reboot"),
}
_RECOVER_IMEX = 5  # The fault is another node's.
_NO_FABRIC, _JOINED = 0, 3


def readings(gpu: Gpu, state: Health, config: HealthConfig) -> Readings:
    """A check that had no answer is left out, so its last verdict stands."""
    found: Readings = {"nvml": None, "temperature": _too_hot(state, config)}
    if (action := state.recovery) is not None:
        unknown = Finding(f"the driver asks for recovery action {action}", loses_work=False)
        found["recovery"] = None if action in (0, _RECOVER_IMEX) else _RECOVERY.get(action, unknown)
    if state.uncorrected_errors is not None:
        found["ecc"] = _memory(gpu, state)
    if state.remap_failed is not None:
        failed = Finding("a row of failed memory could not be remapped", "service")
        found["remap"] = failed if state.remap_failed else None
    if state.fabric:
        found["fabric"] = _fabric(state.fabric)
    return found


def unreachable(failure: Failure) -> Finding:
    """A call that hangs or crashes may be the library's own fault, which harms no pod."""
    reason = f"NVML cannot reach it: {failure}"
    return Finding(reason, "reboot") if failure.is_lost else Finding(reason, loses_work=False)


def needs_reset(action: int) -> bool:
    return bool(action in _RECOVERY and _RECOVERY[action].cure)


def warnings(gpu: Gpu, state: Health) -> tuple[str, ...]:
    def each() -> Iterator[str]:
        if state.remap_pending:
            yield "it has set failed memory aside, and its next reset will replace that"
        elif state.uncorrected_errors and not (state.remap_failed or _memory(gpu, state)):
            yield "it has had an uncorrected memory error, which it contained"
        if state.recovery == _RECOVER_IMEX:
            yield "the driver asks for a recovery of the IMEX domain"
        if state.fabric and state.fabric.health_mask & 3 == 1:
            yield "its NVLink fabric has less than its full bandwidth"

    return tuple(each())


def _memory(gpu: Gpu, state: Health) -> Finding | None:
    # The largest chips confine such an error to the process that met it. If they could not, a new
    # driver asks for a reset. With an old one, a waiting remap is the sign that they did.
    major, minor = gpu.capability or (0, 0)
    can_contain = (major, minor) in ((8, 0), (9, 0)) or major == 10
    is_contained = can_contain and (state.recovery is not None or state.remap_pending is not False)
    if state.uncorrected_errors and not is_contained:
        return Finding("it has had an uncorrected memory error since its last reset", "reset")
    return None


def _fabric(fabric: Fabric) -> Finding | None:
    """CUDA does not start until the GPU has joined, but none of these ends a process."""
    if fabric.state not in (_NO_FABRIC, _JOINED):
        reason = "it has not joined its NVLink fabric yet: is Fabric Manager running?"
        return Finding(reason, loses_work=False)
    if fabric.error:
        return Finding(f"it failed to join its NVLink fabric: {fabric.error}", "reset", False)
    if fabric.health_mask >> 4 & 3 == 1:
        return Finding("its routes in the NVLink fabric are unhealthy", "reset", False)
    if fabric.health_mask >> 8 & 15 > 1:
        return Finding("its NVLink fabric is set up wrongly", "service", False)
    return None


def _too_hot(state: Health, config: HealthConfig) -> str | None:
    for name, degrees, limit in (
        ("the GPU", state.degrees, config.gpu_temp_limit),
        ("its memory", state.memory_degrees, config.memory_temp_limit),
    ):
        if degrees and degrees > limit:
            return f"{name} reached {degrees} C, above the limit of {limit} C"
    return None
