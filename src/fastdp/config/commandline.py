"""What the flags mean together."""

import logging
import os
from functools import partial

from fastdp import config, limits
from fastdp.config import (
    AMD,
    INTEL,
    Cdi,
    ClusterConfig,
    Config,
    Defaults,
    DraConfig,
    DummyFile,
    HealthConfig,
    Host,
    KubeletConfig,
    Monitor,
    ObserveConfig,
    Resource,
    Selector,
    Source,
    values,
)
from fastdp.config.flags import Flags
from fastdp.model import Error

log = logging.getLogger(__name__)

_INTEL_DRIVERS = ("i915", "xe")
_KNOWN_RESOURCES = {
    "amd.com/gpu": Selector(driver="amdgpu", vendor=AMD),
    "npu.intel.com/accel": Selector(driver="intel_vpu", vendor=INTEL),
}


def to_config(given: Flags) -> Config:
    def choice(name: str, choices: tuple[str, ...]) -> str:
        return given.read(name, partial(values.choice, choices=choices))

    for flag, used in (
        ("wsl", given.switch("wsl")),
        ("xpumd-endpoint", given.text("xpumd-endpoint")),
    ):
        if used:
            raise Error(f"--{flag} is unsupported: it needs one of Intel's services")
    if given.switch("cdi-render-group") and not (given.switch("cdi") or given.switch("dra")):
        raise Error("--cdi-render-group needs --cdi or --dra")
    allow_ids, deny_ids = (given.read(flag, _id_list) for flag in ("allow-ids", "deny-ids"))
    if allow_ids and deny_ids:
        raise Error("--allow-ids and --deny-ids cannot be used together")
    defaults = Defaults(
        given.read("shared-dev-num", values.number),
        choice("allocation-policy", config.POLICIES),
        given.read("domain", _domain),
        allow_ids or None,
        deny_ids,
    )
    split = choice("monitoring-mode", ("single", "split")) == "split"
    resources = [*_named(given, defaults), *_devices(given, defaults)]
    resources += _monitors(split) if given.switch("enable-monitoring") else []
    names = [resource.name for resource in resources]
    for name in names:
        if names.count(name) > 1:
            raise Error(f"--resource or --device {name!r}: given twice")
    cdi = Cdi(given.path("cdi-dir"), given.switch("cdi-render-group"))
    return Config(
        resources=tuple(resources),
        file=given.path("config") or None,
        defaults=defaults,
        host=Host(given.directory("prefix").rstrip("/"), given.directory("dev-root")),
        kubelet=KubeletConfig(
            choice("registration", config.REGISTRATIONS),
            given.directory("device-plugin-path", may_come_later=True),
            given.directory("kubelet-dir", may_come_later=True),
        ),
        health=_health(given),
        state_dir=given.path("state-dir"),
        bypath=choice("bypath", config.BYPATH_MODES),
        cdi=cdi if given.switch("cdi") and not given.switch("dra") else None,
        dra=_dra(given, cdi),
        observe=_observe(given),
        cluster=_cluster(given),
        check_period=given.read("allocation-check-period", partial(values.seconds, least=0.1)),
    )


def _health(given: Flags) -> HealthConfig:
    def checks(text: str) -> set[str]:
        return {values.choice(word, config.CHECKS) for word in values.words(text)}

    def limit(own: str) -> int:
        flags = [flag for flag in ("temp-limit", own) if given.is_given(flag)] or [own]
        return min(given.read(flag, values.number) for flag in flags)

    disabled = given.read("disable-checks", checks)
    if not given.switch("health-management"):
        disabled.add("temperature")
    return HealthConfig(
        checks=frozenset(config.CHECKS) - disabled,
        period=given.read("health-period", partial(values.seconds, least=0.01)),
        hold_down=given.read("health-hold-down", values.seconds),
        gpu_temp_limit=limit("gpu-temp-limit"),
        memory_temp_limit=limit("memory-temp-limit"),
    )


def _dra(given: Flags, cdi: Cdi) -> DraConfig | None:
    driver, share, evict = (
        given.text("dra-driver"),
        given.switch("share-mode"),
        given.switch("dra-evict"),
    )
    if not given.switch("dra"):
        for flag, used in ("dra-driver", driver), ("share-mode", share), ("dra-evict", evict):
            if used:
                raise Error(f"--{flag} needs --dra")
        return None
    if given.switch("enable-monitoring"):
        raise Error("--enable-monitoring does not go with --dra: use a claim with adminAccess")
    if driver and not limits.is_domain(driver, 63):
        raise Error(
            f"--dra-driver {driver!r}: expected a lower-case DNS name of at most 63 characters"
        )
    return DraConfig(driver or None, share, evict, cdi)


def _observe(given: Flags) -> ObserveConfig:
    query_port = given.read("query-port", values.port)
    if given.switch("usage") and not query_port:
        raise Error("--usage needs --query-port, which is where it shows")
    return ObserveConfig(
        probe_port=given.read("probe-port", values.port),
        query_port=query_port,
        query_addr=given.text("query-addr").strip("[]") or "127.0.0.1",
        usage=given.switch("usage"),
        sample_period=given.read("sample-period", partial(values.seconds, least=0.05)),
    )


def _cluster(given: Flags) -> ClusterConfig:
    labelling, deleting = given.is_given("node-labels"), given.switch("delete-rejected-pods")
    node = (given.text("hostname-override") or os.environ.get("NODE_NAME", "")).strip().lower()
    if (labelling or deleting or given.switch("dra")) and not limits.is_domain(node):
        raise Error(f"--hostname-override or NODE_NAME must name this node, not {node!r}")
    labels: dict[str, str] = {}
    for item in filter(str.strip, given.text("node-labels").split(",")):
        try:
            labels.update([values.label(item)])
        except Error as error:
            log.warning("--node-labels: ignoring %s", error)
    fixed = tuple(labels.items()) if labelling else None
    return ClusterConfig(given.path("kubeconfig") or None, node, fixed, deleting)


def _id_list(text: str) -> frozenset[int]:
    return frozenset(map(values.hardware_id, values.words(text)))


def _domain(text: str) -> str:
    limits.check_resource_name(f"{text}/name")
    return text


def _named(given: Flags, defaults: Defaults) -> list[Resource]:
    names = [given.read("resource", values.resource_name, each) for each in given.texts("resource")]
    drivers = [given.read("driver", values.name, each) for each in given.texts("driver")]
    on_demand = not names
    sources: list[Source]
    if dummy := given.path("dummy-devices"):
        if len(names) != 1 or drivers:
            raise Error(f"--dummy-devices {dummy}: needs exactly one --resource, and no --driver")
        sources = [DummyFile(dummy)]
    elif drivers:
        if not len(names) == len(drivers) == len(set(drivers)):
            raise Error(f"--driver {drivers[-1]!r}: give each --resource a --driver of its own")
        sources = [Selector(driver=driver) for driver in drivers]
    else:
        if not (names or given.texts("device") or given.path("config")):
            names = [f"gpu.intel.com/{driver}" for driver in _INTEL_DRIVERS]
        sources = [_implied_selector(name) for name in names]

    def filtered(source: Source) -> Source:
        if isinstance(source, Selector):
            return source._replace(allow_ids=defaults.allow_ids, deny_ids=defaults.deny_ids)
        return source

    return [
        Resource(name, filtered(source), defaults.shares, defaults.policy, on_demand=on_demand)
        for name, source in zip(names, sources, strict=True)
    ]


def _implied_selector(resource: str) -> Selector:
    domain, _, name = resource.partition("/")
    if domain == "gpu.intel.com":
        return Selector(driver=name, vendor=INTEL)
    if resource in _KNOWN_RESOURCES:
        return _KNOWN_RESOURCES[resource]
    raise Error(f"--resource {resource!r}: say what it offers, with --driver or --dummy-devices")


def _devices(given: Flags, defaults: Defaults) -> list[Resource]:
    if not given.texts("device"):
        return []
    from fastdp.config import file  # the default daemon does without PyYAML

    return [file.device_flag(text, defaults) for text in given.texts("device")]


def _monitors(split: bool) -> list[Resource]:
    drivers = (
        {f"{each}_monitoring": each for each in _INTEL_DRIVERS} if split else {"monitoring": ""}
    )
    return [
        Resource(f"gpu.intel.com/{name}", Monitor(driver or None), on_demand=True)
        for name, driver in drivers.items()
    ]
