"""STATE_DIR/mig-v1 has an empty file for each slice that we made, and each MIG mode we turned on.

A mark is made after we have seen the place free and before NVML is called, and is removed last. So
wherever we are killed, all that we made has one. Its name says it all, so none is half written.

Two cases make us take another's slice for our own. We may be killed between the mark and the call,
and someone makes the same profile in that place before we are back. Or someone replaces our slice
between two looks or during a pause, and the driver gives the new one the same UUID.

A mark's name is KEY_CLAIM_BOOT.BINDING_UUID.
"""

from pathlib import Path
from typing import NamedTuple

from fastdp.host import Host, boot_id
from fastdp.host.files import list_folder
from fastdp.kinds.nvidia import roots
from fastdp.kinds.nvidia.mig.cuts import prefix
from fastdp.kinds.nvidia.records import MARKS
from fastdp.nvml.records import Gpu, Instance


class Mark(NamedTuple):
    key: str
    claim: str
    life: str  # No slice outlives a boot or a binding of the driver.
    uuid: str = ""  # Empty until the slice has been made.


class Marks:
    """Change them only with a lock on `folder`."""

    def __init__(self, state_dir: str, host: Host) -> None:
        self.folder, self._host = Path(state_dir, MARKS), host

    def of(self, gpu: Gpu) -> list[Mark]:
        names = (name for name in list_folder(self.folder) if name.startswith(prefix(gpu)))
        return [Mark(*name.split("_")) for name in names if name.count("_") == 3]

    def add(self, gpu: Gpu, key: str, claim: str) -> Mark:
        self._path(mark := Mark(key, claim, self._life(gpu))).touch()
        return mark

    def complete(self, mark: Mark, uuid: str) -> None:
        self._path(mark).rename(self._path(mark._replace(uuid=uuid)))

    def remove(self, mark: Mark) -> None:
        self._path(mark).unlink()

    def covers(self, mark: Mark, gpu: Gpu, found: Instance) -> bool:
        """Whether the instance in the mark's place is ours, and not a later one just like it."""
        is_another = mark.uuid and found.uuid and mark.uuid != found.uuid
        return mark.life == self._life(gpu) and not is_another

    def mode(self, gpu: Gpu) -> Path:
        """The mark of its MIG mode."""
        return self.folder / f"{prefix(gpu)}mode_{boot_id(self._host)}"

    def _life(self, gpu: Gpu) -> str:
        binding = roots.bindings(self._host).get(gpu.address or "", ())
        return ".".join([boot_id(self._host), *map(str, binding)])

    def _path(self, mark: Mark) -> Path:
        return self.folder / "_".join(mark)
