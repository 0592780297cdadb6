"""Which control daemon a container joins, and what it needs for that. Pure functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fastdp.allocations.claims import MILLICORES, Allotment, Claim, Mps
from fastdp.kinds.nvidia.mps.board import Daemon
from fastdp.kinds.nvidia.records import ENFORCED
from fastdp.model import ContainerEdits, Error, Mount
from fastdp.nvml.records import Gpu

_PIPE = "/tmp/nvidia-mps"  # CUDA looks here even if a program drops the variable.


class Client(NamedTuple):
    """Its own limits are for a daemon whose clients have shares of different sizes."""

    daemon: Daemon
    percent: int | None = None
    mebibytes: int | None = None

    def edits(self) -> ContainerEdits:
        env = {"CUDA_MPS_PIPE_DIRECTORY": _PIPE}
        if self.percent:
            env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(self.percent)
        if self.mebibytes:
            env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={self.mebibytes}M"
        paths = (self.daemon.pipe, _PIPE), (self.daemon.shm, "/dev/shm")
        return ContainerEdits(mounts=[Mount(*each, read_only=False) for each in paths], env=env)

    def limits(self, uuid: str) -> str:
        daemon = self.daemon
        size = self.mebibytes or daemon.mebibytes[daemon.gpus.index(uuid)]
        threads = f"{self.percent or daemon.percent or 100}% of the threads"
        return f"each process may use {threads}{f' and {size} MiB' * bool(size)}"


def of_replicas(gpu: Gpu, replicas: int, root: str) -> Client:
    """As in NVIDIA's plugin, each gets an equal part, rounded down."""
    size = (gpu.memory or 0) // replicas >> 20 or None
    return Client(Daemon((gpu.uuid,), 100 // replicas, (size,), False, root))


def of_claim(
    claim: Claim, vram: Mapping[str, int | None], root: Callable[[str], str]
) -> dict[int, Client]:
    """By the index of each device that goes through MPS. The last two are by UUID. Raises Error."""
    found = {}
    for index, each in enumerate(claim.devices):
        if each.mps and not _gpu(each).startswith("GPU-"):
            raise Error(f"request {each.request}: MPS needs a whole GPU, and no MIG slice")
        if _is_share(each) and each.terms and each.terms.setup == ENFORCED:
            request = [other for other in claim.devices if other.request == each.request]
            found[index] = _of_shares(request, vram.get(_gpu(each)), root(_gpu(each)))
        elif each.mps and _is_share(each):
            raise Error(f"request {each.request}: MPS for a share needs --enforce mps")
        elif each.mps and not each.admin:
            found[index] = _of_whole(each.mps, claim.devices, root(_gpu(each)))
    return found


def _of_shares(request: Sequence[Allotment], vram: int | None, root: str) -> Client:
    """All shares of a GPU have one daemon, since only one server can have the GPU."""
    first, config = request[0], request[0].mps or Mps()
    if any(each.device != first.device for each in request):
        raise Error(f"request {first.request}: a container's MPS shares must be of one GPU")
    if config.multi_user:
        raise Error(f"request {first.request}: multiUser needs a whole GPU")
    millicores = sum(each.millicores or 0 for each in request)
    size = sum(each.memory or 0 for each in request) or (vram or 0) * millicores // MILLICORES
    percent = min(100 * millicores // MILLICORES, config.percent or 100)
    size = min(filter(None, (size, config.memory)), default=0)
    return Client(Daemon((_gpu(first),), None, (None,), False, root), percent, size >> 20 or None)


def _of_whole(config: Mps, devices: Sequence[Allotment], root: str) -> Client:
    """GPUs with like configs have one daemon, so that a container can use them together."""
    sizes = {
        _gpu(each): each.mps.memory and each.mps.memory >> 20
        for each in devices
        if each.mps and not (each.admin or _is_share(each))
        if each.mps._replace(memory=None) == config._replace(memory=None)
    }
    return Client(Daemon(tuple(sizes), config.percent, (*sizes.values(),), config.multi_user, root))


def _is_share(device: Allotment) -> bool:
    """A claim with all of the compute is alone on its GPU."""
    return not device.admin and (device.millicores or MILLICORES) < MILLICORES


def _gpu(device: Allotment) -> str:
    return device.terms.key if device.terms else ""
