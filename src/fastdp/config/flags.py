"""Every flag, with its help, its parser and its default."""

import os
from collections.abc import Callable
from functools import partial

from fastdp import settings
from fastdp.config.flagset import (
    Flag,
    FlagSet,
    Heading,
    OptionalFlag,
    OptionalSwitch,
    RepeatedFlag,
    SetFlag,
    Switch,
)
from fastdp.model import Error
from fastdp.parsing import names, values
from fastdp.runtime import logs

_CHECKS = settings.CHECKS + settings.NVIDIA_CHECKS
_MAX_FLEET_LIMIT = 200  # Twice as many names must fit in one annotation.


def _one_of(*choices: str) -> Callable[[str], str]:
    return partial(values.choice, choices=choices)


def _seconds(least: float) -> Callable[[str], float]:
    return partial(values.seconds, least=least)


def _path(text: str) -> str:
    if not text or not text.isprintable():
        raise Error(f"{text!r}: expected a path")
    return os.path.abspath(text)


def _optional_path(text: str) -> str:
    return text and _path(text)


def _future_directory(text: str) -> str:
    """A directory that need not exist yet."""
    if os.path.exists(path := _path(text)) and not os.path.isdir(path):
        raise Error(f"{path}: no such directory")
    return path


def _id_list(text: str) -> frozenset[int]:
    return frozenset(map(values.hardware_id, values.words(text)))


def _some_of(*choices: str) -> Callable[[str], frozenset[str]]:
    return lambda text: frozenset(map(_one_of(*choices), values.words(text)))


def _fleet_limit(text: str) -> int:
    if (limit := values.number(text)) > _MAX_FLEET_LIMIT:
        raise Error(f"{limit}: the most is {_MAX_FLEET_LIMIT}")
    return limit


def _lease(text: str) -> str:
    namespace, _, name = text.partition("/")
    if text and not (names.is_domain(namespace, 63) and names.is_domain(name)):
        raise Error(f"{text[:80]!r}: expected NAMESPACE/NAME")
    return text


def _domain(text: str) -> str:
    names.check_resource_name(f"{text}/name")
    return text


def _host_and_port(text: str) -> tuple[str, int] | None:
    if not text:
        return None
    host, colon, port = text.rpartition(":")
    if not colon:
        raise Error(f"{text[:80]!r}: expected HOST:PORT or :PORT")
    return host.strip("[]") or "*", values.port(port)


def _driver_name(text: str) -> str:
    if text and not names.is_domain(text, 63):
        raise Error(f"{text!r}: expected a lower-case DNS name of at most 63 characters")
    return text


class Flags(FlagSet):
    _offer = Heading("What to offer (by default gpu.intel.com/i915 and gpu.intel.com/xe)")
    resource = RepeatedFlag(
        "NAME",
        "gpu.intel.com/DRIVER, amd.com/gpu, nvidia.com/gpu, or any name",
        values.resource_name,
    )
    driver = RepeatedFlag("NAME", "select by kernel driver; one for each --resource", values.name)
    dummy_devices = Flag("FILE", "serve a JSON list as the --resource", _optional_path)
    config = Flag("FILE", "resources in YAML or JSON; edits apply live", _optional_path)
    device = RepeatedFlag("YAML", "device nodes by path or USB ID", str)
    domain = OptionalFlag("NAME", "of --device resources", _domain, settings.DOMAIN)
    allow_ids = SetFlag("IDS", "offer only these PCI device IDs", _id_list)
    deny_ids = SetFlag("IDS", "offer all but these", _id_list)
    auto = Switch("also serve every Intel, AMD and NVIDIA GPU and NPU that is found")
    enable_monitoring = Switch("add a resource that gives every Intel GPU at once")
    monitoring_mode = Flag(
        "MODE", "single, or split by driver", _one_of("single", "split"), "single"
    )
    resource_naming_strategy = OptionalFlag(
        "S",
        "for AMD partitions: single, or mixed for a resource per mode",
        _one_of("single", "mixed"),
        alias="resource_naming_strategy",
    )

    _hand_out = Heading("How to hand it out")
    shared_dev_num = Flag("N", "containers that may share a device", values.number, "1")
    allocation_policy = OptionalFlag(
        "P", ", ".join(settings.POLICIES), _one_of(*settings.POLICIES), "none"
    )
    bypath = Flag(
        "MODE",
        "/dev/dri/by-path: " + ", ".join(settings.BYPATH_MODES),
        _one_of(*settings.BYPATH_MODES),
        "single",
    )
    cdi = Switch("give GPUs through CDI specs")
    cdi_render_group = Switch("with --cdi or --dra, let non-root pods open their GPU")

    _nvidia = Heading("NVIDIA GPUs (as in NVIDIA's plugin; each has a variable, like MIG_STRATEGY)")
    config_file = Flag("FILE", "in NVIDIA's format, or a folder of named ones", _optional_path)
    mig_strategy = OptionalFlag("S", "none, single, mixed (as under --dra), dynamic", str, "none")
    device_list_strategy = RepeatedFlag("S", "envvar, volume-mounts, cdi-cri, cdi-annotations", str)
    device_id_strategy = OptionalFlag("S", "uuid or index", str, "uuid")
    pass_device_specs = OptionalSwitch("give containers the device nodes too")
    nvidia_driver_root = OptionalFlag(
        "DIR", "where the host has the driver, if it is not found", str
    )
    fail_on_init_error = OptionalSwitch("exit if NVML does not start; =false waits for it", "true")

    _dra = Heading("Dynamic Resource Allocation")
    dra = Switch("serve DRA instead of the device plugin API")
    dra_driver = Flag("NAME", "instead of the resource's domain", _driver_name)
    share_mode = Switch("share GPUs by millicores and memory")
    dra_evict = Switch("evict the pods of an unhealthy GPU")

    _enforce = Heading("Enforcing shares")
    enforce = SetFlag("LIST", ",".join(settings.MEANS), _some_of(*settings.MEANS))
    enforce_grace = Flag("TIME", "from a warning to the eviction", _seconds(0.1), "30s")

    _health = Heading("Health")
    health_period = Flag("TIME", "between polls", _seconds(0.01), "5s")
    health_hold_down = Flag(
        "TIME", "how long a polled fault must be gone to clear", values.seconds, "15s"
    )
    disable_checks = SetFlag("LIST", ",".join(_CHECKS), _some_of(*_CHECKS))
    health_management = Switch("check temperatures too")
    temp_limit = OptionalFlag("C", "for every sensor", values.number, str(settings.TEMP_LIMIT))
    gpu_temp_limit = OptionalFlag("C", "for the GPU's own", values.number, str(settings.TEMP_LIMIT))
    memory_temp_limit = OptionalFlag(
        "C", "for its memory's", values.number, str(settings.TEMP_LIMIT)
    )

    _heal = Heading("Healing")
    heal = SetFlag(
        "LIST",
        "evict,repair: move a failed GPU's pods, and reset it",
        _some_of(*settings.HEAL_MEANS),
    )
    heal_dry_run = Switch("only report what would be done")
    heal_node_limit = Flag("N", "GPUs to heal on this node in one window", values.number, "4")
    heal_fleet_limit = Flag("N", "the same on all nodes together", _fleet_limit, "10")
    heal_window = Flag("TIME", "of those limits", _seconds(1), "10m")
    heal_lease = Flag(
        "NS/NAME", "of the fleet's brake, or empty", _lease, "kube-system/fastdp-heal"
    )

    _operate = Heading("Operating it (all off by default)")
    probe_port = Flag("PORT", "serve /healthz and /readyz", values.port)
    query_port = Flag("PORT", "serve those, /metrics, /devices, /usage and /graph", values.port)
    query_addr = Flag("ADDR", "of the query server", str, "127.0.0.1")
    usage = Switch("sample each pod's use of its GPU; needs hostPID")
    sample_period = Flag("TIME", "between samples", _seconds(0.05), "1s")
    telemetry = Switch("read each GPU's sensors, and find the idle ones")
    idle_after = Flag("TIME", "for which a held GPU must be unused", _seconds(0.1), "30m")
    node_report = Switch("list the GPUs on the Node, for kubectl fastdp; turns on the next two")
    events = Switch("report faults and cordons as Events, and in a Node condition")
    node_cordons = Switch("obey the node's cordon.fastdp/DEVICE annotations")
    node_labels = OptionalFlag("K=V,...", "label the node with these, and with its GPUs", str)
    delete_rejected_pods = Switch("those that failed admission and have a controller")
    allocation_check_period = Flag("T", "between checks of pods and labels", _seconds(0.1), "30s")
    kubeconfig = Flag("FILE", "instead of the in-cluster token", _optional_path)
    hostname_override = Flag("NAME", "the node's name, instead of $NODE_NAME", str)

    _places = Heading("Where things are")
    registration = Flag(
        "MODE", " or ".join(settings.REGISTRATIONS), _one_of(*settings.REGISTRATIONS), "kubelet"
    )
    device_plugin_path = Flag(
        "DIR", "of kubelet.sock", _future_directory, settings.DEVICE_PLUGIN_PATH
    )
    kubelet_dir = Flag("DIR", "the kubelet's root", _future_directory, settings.KUBELET_DIR)
    state_dir = Flag(
        "DIR",
        "what outlives a restart; or $FASTDP_STATE_DIR",
        _path,
        os.environ.get("FASTDP_STATE_DIR") or "/var/lib/fastdp",
    )
    cdi_dir = Flag("DIR", "where the runtime reads specs", _path, "/var/run/cdi")
    dev_root = Flag(
        "DIR", "where the host's /dev is mounted; replies still say /dev", _optional_path
    )
    cgroup_root = Flag("DIR", "where the host's /sys/fs/cgroup is mounted", _optional_path)
    host_root = Flag("DIR", "where the host's / is mounted, for NVIDIA's driver", _optional_path)
    prefix = Flag("DIR", "use DIR/sys and DIR/dev, in replies too", _optional_path)

    _other = Heading(
        "Other (docs/flags.md has the rarer flags, and the commands that the chart runs)"
    )
    v = Flag(
        "N",
        "from 1, also log each allocation and attempt to register",
        partial(values.number, least=0),
        "0",
    )
    version = Switch("print the version")

    _unlisted = Heading("")
    help = Switch("print this", short_name="h")
    heal_retry = Flag("TIME", "between two repairs of one GPU", _seconds(0.1), "1m")
    telemetry_period = Flag("TIME", "between readings", _seconds(0.05), "15s")
    log_level = OptionalFlag("LEVEL", "generic-device-plugin's", _one_of(*logs.LEVELS))
    listen = Flag("ADDR", "generic-device-plugin's", _host_and_port)
    plugin_directory = OptionalFlag("DIR", "generic-device-plugin's", _future_directory)
    json = Switch("for commands that print")
    watch = Switch("for status")
    reason = Flag("TEXT", "for cordon and drain", str)
    wsl = Switch("Intel's; refused")
    xpumd_endpoint = Flag("PATH", "Intel's; refused", str)
    logtostderr = Switch("klog's; ignored")
    alsologtostderr = Switch("klog's; ignored")
    stderrthreshold = Flag("LEVEL", "klog's; ignored", str)
    vmodule = Flag("LIST", "klog's; ignored", str)
