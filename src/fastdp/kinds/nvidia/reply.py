"""What a container gets for a GPU or a slice. Pure functions."""

from collections.abc import Set

from fastdp.inventory.unit import Skip
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.records import CDI_KIND, Access, Member, bare
from fastdp.model import ContainerEdits, Device, Mount, Node
from fastdp.parsing.names import slug
from fastdp.settings import Config

_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_MOUNTS = "/var/run/nvidia-container-devices"
_BY_CDI = {"cdi-annotations", "cdi-cri"}


def to_device(
    member: Member, resource: str, replicas: int, options: Options, config: Config
) -> Device | Skip:
    """The CDI names are for the runtime. The variable and the mounts are for NVIDIA's runtime."""
    access, strategies = member.access, _strategies(options, member.access)
    name = member.uuid if options.device_id_strategy == "uuid" else member.nvml_position
    if reason := _objection(member, name, options):
        return Skip(reason, reserved=True, warn=True)
    if member.is_on_demand:  # Its claim's spec has the rest.
        cdi_devices = [f"{CDI_KIND}={bare(member.gpu)}"]
        own, numa_node = member.card.name(member.slice), member.card.numa_node
        return Device(own, ids=[member.uuid], cdi_devices=cdi_devices, numa_node=numa_node)
    cdi_name = f"{CDI_KIND}={member.uuid}" if access.has_spec else f"nvidia.com/gpu={name}"
    key = f"{options.cdi_annotation_prefix}nvidia-device-plugin_{slug(resource)}"
    # DRA has no annotations, and passes CDI names itself.
    by_cri = "cdi-cri" in strategies or (config.dra and "cdi-annotations" in strategies)
    mounted = "volume-mounts" in strategies
    nodes = member.card.nodes(member.slice) if _passes_nodes(options, access, config) else ()
    return Device(
        member.card.name(member.slice),
        ids=[f"{member.uuid}::{n}" for n in range(replicas)] if replicas > 1 else [member.uuid],
        nodes=[
            Node(f"{access.host_dev}/{node}", config.host.reported_path(f"/dev/{node}"))
            for node in nodes
        ],
        mounts=[Mount("/dev/null", f"{_MOUNTS}/{name}", read_only=False)] if mounted else (),
        env={_VARIABLE: _MOUNTS if mounted else name} if mounted or "envvar" in strategies else {},
        annotations={key: cdi_name} if "cdi-annotations" in strategies else {},
        cdi_devices=[cdi_name] if by_cri else (),
        numa_node=member.card.numa_node,
    )


def common(options: Options, access: Access, config: Config) -> ContainerEdits | None:
    """What a container gets once, however many GPUs it has."""
    switches = {
        "gdrcopy": options.gdrcopy_enabled,
        "gds": options.gds_enabled,
        "mofed": options.mofed_enabled,
    }
    names = [name for name, is_on in switches.items() if is_on]
    env = {f"NVIDIA_{name.upper()}": "enabled" for name in names}
    channels = [n for n in options.imex_channel_ids if f"imex-{n}" in access.features]
    names += (f"imex-{number}" for number in channels)
    parts = [part for name in names for part in access.features.get(name, ())]
    if channels and "volume-mounts" in options.device_list_strategy:
        parts += (Mount("/dev/null", f"{_MOUNTS}/imex/{n}", read_only=False) for n in channels)
    elif channels:
        env["NVIDIA_IMEX_CHANNELS"] = ",".join(map(str, channels))
    if _passes_nodes(options, access, config):
        parts[:0] = access.control_nodes
    nodes = [part for part in parts if isinstance(part, Node)]
    mounts = [part for part in parts if isinstance(part, Mount)]
    return ContainerEdits(nodes, mounts, env) if parts or env else None


def _strategies(options: Options, access: Access) -> Set[str]:
    """By default, the reply works both with a runtime that knows CDI and with NVIDIA's.

    If we cannot see the node, our spec lacks the toolkit's hooks, and its runtime does better.
    """
    is_whole = access.has_spec and access.has_runtime is not None
    return options.device_list_strategy or {"envvar", *["cdi-cri"] * is_whole}


def uses_cdi(options: Options, access: Access) -> bool:
    return not _BY_CDI.isdisjoint(_strategies(options, access))


def advice(options: Options, access: Access) -> str | None:
    """Why pods may start with no GPU."""
    if uses_cdi(options, access):
        return None
    if not options.device_list_strategy:
        return (
            "pods need NVIDIA's runtime, since fastdp cannot see the node's driver and its folder "
            "of CDI specs: mount them and pass --host-root, or pass --device-list-strategy=envvar"
        )
    if access.has_runtime is False:
        return "the device list strategy needs NVIDIA's runtime, which this node seems to lack"
    return None


def _objection(member: Member, name: str, options: Options) -> str | None:
    access = member.access
    for number in options.imex_channel_ids if options.imex_required else ():
        if f"imex-{number}" not in access.features:
            return f"the IMEX channel {number} is required, and its node is missing"
    if not uses_cdi(options, access):
        return None
    if access.others_define is not None and name not in access.others_define:
        return (
            f"no CDI spec defines nvidia.com/gpu={name}, and fastdp cannot write one, since it "
            "does not find the driver: see --nvidia-driver-root"
        )
    return access.lacks.get(member.gpu.uuid if member.is_on_demand else member.uuid)


def _passes_nodes(options: Options, access: Access, config: Config) -> bool:
    """A CDI device has the nodes already. The spec of --cdi needs them.

    So does a claim that names no CDI device, since only one of its requests can set the variable.
    """
    strategies = _strategies(options, access)
    if config.cdi or (config.dra and not uses_cdi(options, access)):
        return True
    return options.pass_device_specs and not strategies <= _BY_CDI
