"""Writing a plugin for your own hardware."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from fastdp import settings
from fastdp.model import Device, Error, PolicyFunction, StrPath
from fastdp.parsing import names


@dataclass(frozen=True)
class Plugin:
    """A resource, and how to find its devices.

    resource: The name that pods ask for, as domain/name.
    scan: Returns or yields every Device. An unchanged result sends nothing to the kubelet. If the
        first scan raises, so does `serve`. If a later one raises OSError or Error, that is logged
        and the last good list stays. Any other exception ends `serve`, which raises it.
    watch: Files and directories, which need not exist yet. A change to such a file, or an entry
        that comes or goes in such a directory, calls for a scan. sysfs sends no such events.
    rescan_period: The seconds between scans when nothing happens. Lower it to poll.
    policy: The name of an allocation policy, or a function `policy(available, must_include, size)`.
        That gets the free and healthy IDs, those that the kubelet requires, and the total number
        wanted. It returns IDs, best first. fastdp keeps the required ones, drops unknown ones, and
        adds more if there are too few. If it raises or takes over 5 s, the policy "none" chooses.
        It may be called from several threads at once. Under DRA the scheduler chooses instead.
    pre_start: Is called with a container's devices before each start of that container, perhaps
        for several at once. If it raises or takes over 30 s, the start fails. Under DRA it runs
        once, when a claim is prepared, and other claims wait for it. If it raises there, the
        kubelet tries again. It does not run for devices that are claimed with adminAccess.
    """

    resource: str
    scan: Callable[[], Iterable[Device]]
    _: KW_ONLY
    watch: Sequence[StrPath] = ()
    rescan_period: float = 30.0
    policy: str | PolicyFunction = "none"
    pre_start: Callable[[list[Device]], object] | None = None

    def __post_init__(self) -> None:
        names.check_resource_name(self.resource)
        if not callable(self.policy):
            _check_choice("policy", self.policy, settings.POLICIES)
        if isinstance(self.watch, str | os.PathLike):
            raise Error(f"watch must be a list of paths, not {self.watch!r}")
        if not self.rescan_period > 0:
            raise Error(f"rescan_period must be above 0, not {self.rescan_period!r}")


def serve(
    *plugins: Plugin,
    args: Sequence[StrPath] | None = None,
    registration: str = "kubelet",
    device_plugin_path: StrPath = settings.DEVICE_PLUGIN_PATH,
    kubelet_dir: StrPath = settings.KUBELET_DIR,
) -> None:
    """Serves the plugins until SIGTERM, SIGINT, SIGHUP or SIGQUIT. Call it from the main thread.

    `registration`, `device_plugin_path` and `kubelet_dir` mean the same as the flags of those
    names. Logs go to the logger "fastdp", and to stderr if no handler is set up.

    Without `args`, only the device plugin API is served: no port is opened and no state directory
    is used. With `args`, such as `sys.argv[1:]` or an empty list, the program has all of fastdp's
    flags and commands:

    - A flag overrides the keyword of its name. For a command such as `list`, this returns when the
      command is done.
    - fastdp's own GPU resources are served only if --resource or --config asks for them. A device
      of yours that includes a node of one of their GPUs is then skipped.
    - Your devices can be cordoned, and one that includes a GPU's node gets that GPU's faults.
    - --allocation-policy applies to each plugin whose policy is "none".
    - --shared-dev-num, --share-mode and --cdi do not apply to your plugins. Use a Device's `ids`
      and `cdi_devices` instead.
    - With --dra, each ID becomes a DRA device, by default of the driver that is named like the
      resource's domain.

    Raises Error for a bad argument, whatever a first scan raises, and any other exception that
    ends one of fastdp's threads. No socket is left behind either way.
    """
    # These imports are late so that `import fastdp` stays cheap.
    from fastdp.cli import commands
    from fastdp.config.commandline import to_config
    from fastdp.config.flags import Flags
    from fastdp.daemon import main
    from fastdp.runtime import logs

    _check_choice("registration", registration, settings.REGISTRATIONS)
    if not plugins or len({plugin.resource for plugin in plugins}) < len(plugins):
        raise Error("serve needs at least one plugin, and a different resource for each")
    if isinstance(args, str):
        raise Error(f"args must be a list of strings, not {args!r}")
    resources = [
        settings.Resource(p.resource, p, policy=p.policy, pre_start=p.pre_start, kind="custom")
        for p in plugins
    ]
    kubelet = settings.KubeletConfig(
        registration, os.path.abspath(device_plugin_path), os.path.abspath(kubelet_dir)
    )
    if args is None:
        logs.start()
        config = to_config(Flags([]), resources)
        health = config.health._replace(disabled=frozenset(settings.CHECKS))
        main.run(config._replace(kubelet=kubelet, health=health, state_dir=""))
    else:
        keywords = zip(
            ("--registration", "--device-plugin-path", "--kubelet-dir"), kubelet, strict=True
        )
        commands.run(Flags([*map("=".join, keywords), *map(str, args)]), resources)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(choices)}, not {value!r}")
