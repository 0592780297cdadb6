"""Finds the flags that have no effect beside the others."""

from collections.abc import Iterator

from fastdp.config.flags import Flags
from fastdp.kinds.drm.selection import AMD_RESOURCE
from fastdp.settings import Config


def flags(given: Flags, config: Config) -> Iterator[str]:
    def has(*kinds: str) -> bool:
        """A file may come to have any kind."""
        return bool(config.file) or any(each.kind in kinds for each in config.resources)

    evicts, command = "evict" in config.enforce.means, next(iter(given.words), None)
    uses_plugins = not config.dra or bool(config.file or given.device)
    uses_api = config.cluster.is_used or config.dra or config.enforce.means or config.files
    serves_amd = config.file or any(each.name == AMD_RESOURCE for each in config.resources)
    conditions = {  # For each group of flags: whether they count, and why not.
        "temp-limit gpu-temp-limit memory-temp-limit": (
            "temperature" not in config.health.disabled,
            "while temperatures are not checked: see --health-management",
        ),
        "health-management": (
            "temperature" not in config.health.disabled,
            "with its check disabled",
        ),
        "enforce-grace": (evicts, "without --enforce evict"),
        "heal-node-limit heal-window heal-lease": (given.heal, "without --heal"),
        "heal-fleet-limit": (given.heal and given.heal_lease, "without --heal and its lease"),
        "heal-retry": ("repair" in given.heal, "without --heal repair"),
        "sample-period": (given.usage or evicts, "without --usage or --enforce evict"),
        "telemetry-period idle-after": (given.telemetry, "without --telemetry"),
        "query-addr": (given.query_port, "without --query-port"),
        "monitoring-mode": (given.enable_monitoring, "without --enable-monitoring"),
        "domain": (given.device or config.file, "without --device or --config"),
        "resource-naming-strategy": (serves_amd, f"without the resource {AMD_RESOURCE}"),
        "kubeconfig hostname-override": (uses_api, "without a feature that uses the API server"),
        "enable-monitoring": (has("drm"), "without a resource of Intel GPUs"),
        "pass-device-specs": (
            any("cdi-" not in each for each in given.device_list_strategy or [""]),
            "with only cdi- list strategies",
        ),
        "host-root": (has("nvidia") or command == "mps", "without a resource of NVIDIA GPUs"),
        "allocation-policy cdi": (uses_plugins, "under --dra"),
        "shared-dev-num": (has("drm", "nvidia", "dummy"), "without a GPU or dummy resource"),
        "allow-ids deny-ids": (has("drm", "nvidia"), "without a GPU resource"),
        "log-level": (not given.v, "beside -v"),
        "json": (command in ("list", "status"), "outside `list` and `status`"),
        "watch": (command == "status", "outside `status`"),
        "reason": (command in ("cordon", "drain"), "outside `cordon` and `drain`"),
        "logtostderr alsologtostderr stderrthreshold vmodule": (False, "in fastdp"),
    }
    present = given.names()
    for names, (counts, why) in conditions.items():
        for name in (name for name in names.split() if name in present and not counts):
            yield f"--{name} has no effect {why}"
