"""What the flags mean together."""

import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from fastdp import settings
from fastdp.config import unused
from fastdp.config.flags import Flags
from fastdp.host import Host
from fastdp.kinds.drm.selection import (
    AMD_RESOURCE,
    INTEL_DRIVERS,
    KNOWN_RESOURCES,
    Selector,
    implied_selector,
)
from fastdp.model import Error
from fastdp.parsing import values
from fastdp.settings import Config, Defaults, Resource

log = logging.getLogger(__name__)

_PEER_CONFIG = "/etc/generic-device-plugin/config.yaml"  # That tool reads it unasked.
_NVIDIA = "nvidia.com/gpu"
_INTEL = tuple(f"gpu.intel.com/{driver}" for driver in INTEL_DRIVERS)
_USUAL = (*_INTEL, *KNOWN_RESOURCES, _NVIDIA)


def to_config(given: Flags, plugins: Sequence[Resource] = ()) -> Config:
    """`plugins` are a library user's resources. With any, the default GPUs are not served."""
    config = to_config_anywhere(given, plugins)
    for flag, path in zip(
        ("prefix", "dev-root", "cgroup-root", "host-root"), config.host, strict=True
    ):
        if path and not os.path.isdir(path):
            raise Error(f"--{flag} {path}: no such directory")
    if config.cluster.is_used or config.dra or config.enforce.means:
        config.cluster.check_node()
    return config


def to_config_anywhere(given: Flags, plugins: Sequence[Resource] = ()) -> Config:
    """Leaves out the checks that can pass only on the node itself."""
    for flag, used in ("wsl", given.wsl), ("xpumd-endpoint", given.xpumd_endpoint):
        if used:
            raise Error(f"--{flag} is unsupported: it needs one of Intel's services")
    if given.cdi_render_group and not (given.cdi or given.dra):
        raise Error("--cdi-render-group needs --cdi or --dra")
    if given.allow_ids and given.deny_ids:
        raise Error("--allow-ids and --deny-ids cannot be used together")
    defaults = Defaults(
        shares=given.shared_dev_num,
        policy=given.allocation_policy or "",
        domain=given.domain,
        allow_ids=given.allow_ids or None,
        deny_ids=given.deny_ids,
    )
    cdi, heal = settings.Cdi(given.cdi_dir, given.cdi_render_group), _heal(given)
    config = Config(
        resources=(),
        file=given.config or None,
        defaults=defaults,
        host=Host(
            given.prefix.rstrip("/"), given.dev_root, given.cgroup_root, given.host_root.rstrip("/")
        ),
        kubelet=settings.KubeletConfig(
            given.registration,
            given.plugin_directory or given.device_plugin_path,
            given.kubelet_dir,
        ),
        health=_health(given),
        state_dir=given.state_dir,
        bypath=given.bypath,
        specs=cdi,
        cdi=cdi if given.cdi else None,
        dra=_dra(given),
        observe=_observe(given),
        cluster=_cluster(given, heal),
        check_period=given.allocation_check_period,
        nvidia=_nvidia(given),
        resource_naming=given.resource_naming_strategy,
        enforce=_enforce(given),
        heal=heal,
    )
    others = [
        *_devices(given, config),
        *(replace(r, policy=defaults.policy) if r.policy == "none" else r for r in plugins),
    ]
    if not (others or config.file or given.resource) and os.path.exists(
        peer_file := config.host.prefix + _PEER_CONFIG
    ):
        config = config._replace(file=peer_file)
    named = _named(given, config, use_default=not (others or config.file or given.auto))
    resources = (*named, *others, *_monitors(given))
    names = [resource.name for resource in resources]
    for name in names:
        if names.count(name) > 1:
            raise Error(f"--resource or --device {name!r}: given twice")
    if given.auto:
        auto = (replace(_gpus(name, None, config), on_demand=True) for name in _USUAL)
        config = config._replace(auto=tuple(auto))
    config = config._replace(resources=config.with_auto(resources))
    return config._replace(warnings=tuple(unused.flags(given, config)))


def _health(given: Flags) -> settings.HealthConfig:
    def limit(own: int | None) -> int:
        return min(filter(None, [given.temp_limit, own]), default=settings.TEMP_LIMIT)

    return settings.HealthConfig(
        disabled=given.disable_checks.union([] if given.health_management else ["temperature"]),
        period=given.health_period,
        hold_down=given.health_hold_down,
        gpu_temp_limit=limit(given.gpu_temp_limit),
        memory_temp_limit=limit(given.memory_temp_limit),
    )


def _dra(given: Flags) -> settings.DraConfig | None:
    driver, share, evict = given.dra_driver, given.share_mode, given.dra_evict
    if not given.dra:
        for flag, used in ("dra-driver", driver), ("share-mode", share), ("dra-evict", evict):
            if used:
                raise Error(f"--{flag} needs --dra")
        return None
    if given.enable_monitoring:
        raise Error("--enable-monitoring does not go with --dra: use a claim with adminAccess")
    return settings.DraConfig(driver or None, share, evict)


def _enforce(given: Flags) -> settings.EnforceConfig:
    for means in sorted(given.enforce & {"limit", "mps"}) if not given.share_mode else ():
        raise Error(f"--enforce {means} needs --dra and --share-mode")
    if "compute" in given.enforce and "evict" not in given.enforce:
        raise Error("--enforce compute needs evict in the list too")
    return settings.EnforceConfig(given.enforce, given.enforce_grace)


def _heal(given: Flags) -> settings.HealConfig:
    if given.heal_dry_run and not given.heal:
        raise Error("--heal-dry-run needs --heal")
    if "evict" in given.heal and given.dra_evict:
        raise Error("--heal evict does not go with --dra-evict, which obeys no budget or brake")
    if "evict" in given.heal and "cordon" in given.disable_checks:
        raise Error("--heal evict does not go with --disable-checks cordon")
    return settings.HealConfig(
        given.heal,
        given.heal_dry_run,
        node_limit=given.heal_node_limit,
        fleet_limit=given.heal_fleet_limit,
        window=given.heal_window,
        retry=given.heal_retry,
        lease=given.heal_lease,
        hold_down=given.health_hold_down,
    )


def _observe(given: Flags) -> settings.ObserveConfig:
    if given.usage and not given.query_port:
        raise Error("--usage needs --query-port, which is where it shows")
    return settings.ObserveConfig(
        telemetry=given.telemetry,
        telemetry_period=given.telemetry_period,
        idle_after=given.idle_after,
        probe_port=given.probe_port,
        query_port=given.query_port,
        query_addr=given.query_addr.strip("[]") or "127.0.0.1",
        listen=given.listen,
        usage=given.usage,
        sample_period=given.sample_period,
    )


def _cluster(given: Flags, heal: settings.HealConfig) -> settings.ClusterConfig:
    for flag, used in ("node-cordons", given.node_cordons), ("node-report", given.node_report):
        if used and "cordon" in given.disable_checks:
            raise Error(f"--{flag} does not go with --disable-checks cordon")
    node = (given.hostname_override or os.environ.get("NODE_NAME", "")).strip().lower()
    labels: dict[str, str] = {}
    for item in filter(str.strip, (given.node_labels or "").split(",")):
        try:
            labels.update([values.label(item)])
        except Error as error:
            log.warning("--node-labels: ignoring %s", error)
    return settings.ClusterConfig(
        kubeconfig=given.kubeconfig or None,
        node=node,
        labels=None if given.node_labels is None else tuple(labels.items()),
        delete_rejected=given.delete_rejected_pods,
        events=given.events or given.node_report or heal.uses_api,
        cordons=given.node_cordons or given.node_report or "evict" in heal.means,
        report=given.node_report,
        pod=os.environ.get("FASTDP_POD", "").strip(),
    )


def _nvidia(given: Flags) -> settings.NvidiaConfig:
    flags = {
        "mig-strategy": given.mig_strategy,
        "device-list-strategy": ",".join(given.device_list_strategy) or None,
        "device-id-strategy": given.device_id_strategy,
        "pass-device-specs": given.pass_device_specs,
        "nvidia-driver-root": given.nvidia_driver_root,
        "fail-on-init-error": given.fail_on_init_error,
    }
    used = {flag: str(value) for flag, value in flags.items() if value is not None}
    path = given.config_file
    if given.auto:  # Most nodes of a mixed fleet have no NVML.
        used.setdefault("fail-on-init-error", "false")
    if _NVIDIA in given.resource and not (given.driver or given.dummy_devices):
        # Another program may own so common a variable, so it counts only beside that resource.
        variable = os.environ.get("CONFIG_FILE")
        path = path or (os.path.abspath(variable) if variable else "")
    elif (used or path) and not (given.config or given.auto):
        flag = next(iter(used), "config-file")
        raise Error(f"--{flag} needs --resource {_NVIDIA} with no --driver, --auto or --config")
    return settings.NvidiaConfig(used, path or None)


def _named(given: Flags, config: Config, *, use_default: bool) -> list[Resource]:
    """The resources of --resource, with --driver or --dummy-devices.

    A named resource is registered even if it has no devices. The default ones and nvidia.com/gpu,
    like those of --auto, wait for their first device.
    """
    names, drivers, defaults = given.resource, given.driver, config.defaults
    if path := given.dummy_devices:
        from fastdp.kinds.dummy import DummyFile

        if len(names) != 1 or drivers:
            raise Error(f"--dummy-devices {path}: needs exactly one --resource, and no --driver")
        return [Resource(names[0], DummyFile(path), defaults.shares, defaults.policy, kind="dummy")]
    if drivers and not len(names) == len(drivers) == len(set(drivers)):
        raise Error(f"--driver {drivers[-1]!r}: give each --resource a --driver of its own")
    if use_default and not names and given.resource_naming_strategy:
        names = [AMD_RESOURCE]
    if use_default and not names:
        return [replace(_gpus(name, None, config), on_demand=True) for name in _INTEL]
    named = [_gpus(name, driver, config) for name, driver in itertools.zip_longest(names, drivers)]
    return [replace(each, expected=each.on_demand) for each in named]


def _gpus(name: str, driver: str | None, config: Config) -> Resource:
    defaults = config.defaults
    if name == _NVIDIA and not driver:
        from fastdp.kinds.nvidia import selection

        request = selection.request(selection.Selector(), config.nvidia.flags)
        return Resource(
            name, request, defaults.shares, defaults.policy, on_demand=True, kind="nvidia"
        )
    selector = Selector(driver) if driver else implied_selector(name)
    selector = selector._replace(allow_ids=defaults.allow_ids, deny_ids=defaults.deny_ids)
    return Resource(name, selector, defaults.shares, defaults.policy, kind="drm")


def _devices(given: Flags, config: Config) -> list[Resource]:
    if not given.device:
        return []
    from fastdp.config import file  # The default daemon does without PyYAML.

    return [file.device_flag(text, config) for text in given.device]


def _monitors(given: Flags) -> list[Resource]:
    """Each one's source is the driver whose GPUs it gives, or None for all."""
    drivers = INTEL_DRIVERS if given.monitoring_mode == "split" else [None]
    return [
        Resource(
            f"gpu.intel.com/{driver}_monitoring" if driver else "gpu.intel.com/monitoring",
            driver,
            on_demand=True,
            kind="monitoring",
        )
        for driver in drivers
        if given.enable_monitoring
    ]
