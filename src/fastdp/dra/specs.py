"""A CDI spec for each prepared claim, with its devices' nodes as they are now."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from fastdp import files, limits
from fastdp.config import Cdi
from fastdp.dra.claims import Allotment, Claim, checked_uid
from fastdp.dra.pool import Entry
from fastdp.grants import cdi
from fastdp.model import Grant
from fastdp.sources.roster import is_lost


class Specs:
    def __init__(self, driver: str, config: Cdi) -> None:
        self._class, self._config = f"claim-{limits.slug(driver)}", config
        self.folder = Path(config.directory)
        self.prefix = f"fastdp-{self._class}_"

    def device(self, claim: Claim, index: int) -> str:
        """With the UID in it, since runtimes cache names."""
        return f"fastdp/{self._class}={claim.uid}-{index}"

    def write(self, claim: Claim, entries: Mapping[str, Entry]) -> None:
        """Leaves out a device that is not there: better no container than the wrong GPU."""
        grants = {
            index: (each, entry, entry.member.grant([entry.device]))
            for index, each in enumerate(claim.devices)
            if (entry := entries.get(each.device)) and not is_lost(entry.faults)
        }
        edits = {}
        for index, (allotment, entry, grant) in grants.items():
            # The runtime does not join values, so each device carries those of its whole request.
            together = [each for each in grants.values() if each[0].request == allotment.request]
            whole = grant._replace(env=_env([(a, g) for a, _, g in together]))
            # Nor does it join mounts, and `--bypath links` has one for all the GPUs.
            if (alike := [e.device for _, e, _ in together if e.member is entry.member])[1:]:
                whole = whole._replace(mounts=entry.member.grant(alike).mounts)
            groups = cdi.render_groups(entry.device, self._config)
            edits[f"{claim.uid}-{index}"] = cdi.edits(whole, groups)
        if edits:
            text = cdi.spec(f"fastdp/{self._class}", edits)
            files.write_atomically(str(self._path(claim.uid)), text, durable=False)
        else:
            self.delete(claim.uid)

    def delete(self, uid: str) -> None:
        if self._path(uid).exists():
            self._path(uid).unlink()

    def uids(self) -> Iterator[str]:
        return (p.stem.removeprefix(self.prefix) for p in self.folder.glob(f"{self.prefix}*.json"))

    def _path(self, uid: str) -> Path:
        return self.folder / f"{self.prefix}{checked_uid(uid)}.json"


def _env(devices: list[tuple[Allotment, Grant]]) -> dict[str, str]:
    keys = dict.fromkeys(key for _, grant in devices for key in grant.env)
    env = {k: ",".join(dict.fromkeys(g.env[k] for _, g in devices if k in g.env)) for k in keys}
    if all(each.millicores for each, _ in devices):
        env["FASTDP_MILLICORES"] = ",".join(str(each.millicores) for each, _ in devices)
    if all(each.memory for each, _ in devices):
        env["FASTDP_MEMORY_BYTES"] = ",".join(str(each.memory) for each, _ in devices)
    return env
