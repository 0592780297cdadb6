"""Writing a plugin for your own hardware."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from fastdp import settings
from fastdp.model import Device, Error, PolicyFunction, StrPath
from fastdp.parsing import names


@dataclass(frozen=True)
class Plugin:
    """A resource, and how to find its devices."""

    resource: str
    scan: Callable[[], Iterable[Device]]
    """Returns every device. If it raises OSError or Error, the last good list stays."""
    _: KW_ONLY
    watch: Sequence[StrPath] = ()
    """Files and directories whose changes call for a scan. They need not exist yet."""
    rescan_period: float = 30.0
    """Seconds between scans when nothing happens."""
    policy: str | PolicyFunction = "none"
    """A built-in policy's name, or `policy(available, must_include, size)`, which returns IDs."""
    pre_start: Callable[[list[Device]], object] | None = None
    """Called with a container's devices before each start. If it raises, the start fails."""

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

    `args` is a command line for the daemon, such as `sys.argv[1:]`. Its flags win over the other
    keywords. Without it, no port is opened and no state directory is used.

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
