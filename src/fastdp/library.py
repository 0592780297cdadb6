"""Writing a plugin for your own hardware."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from fastdp import config, limits
from fastdp.model import Device, Error, StrPath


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
    policy: str = "none"
    pre_start: Callable[[list[Device]], object] | None = None
    """Called with a container's devices before each start. If it raises, the start fails."""

    def __post_init__(self) -> None:
        limits.check_resource_name(self.resource)
        _check_choice("policy", self.policy, config.POLICIES)
        if isinstance(self.watch, str | os.PathLike):
            raise Error(f"watch must be a list of paths, not {self.watch!r}")
        if not self.rescan_period > 0:
            raise Error(f"rescan_period must be above 0, not {self.rescan_period!r}")

    def _paths(self) -> list[str]:
        return [os.fspath(path) for path in self.watch]

    def _scan(self) -> list[Device]:
        devices = list(self.scan())
        try:
            limits.check_devices(devices)
        except Error as error:
            raise Error(f"{self.resource}: {error}") from None
        return devices


def serve(
    *plugins: Plugin,
    registration: str = "kubelet",
    device_plugin_path: StrPath = config.DEVICE_PLUGIN_PATH,
    kubelet_dir: StrPath = config.KUBELET_DIR,
) -> None:
    """Serves the plugins until SIGTERM, SIGINT, SIGHUP or SIGQUIT. Call it from the main thread.

    Raises Error for a bad argument, whatever a first scan raises, and any other exception that
    ends one of fastdp's threads. No socket is left behind either way.
    """
    from fastdp import daemon, logs  # `import fastdp` should not cost an import of gRPC

    _check_choice("registration", registration, config.REGISTRATIONS)
    if not plugins or len({plugin.resource for plugin in plugins}) < len(plugins):
        raise Error("serve needs at least one plugin, and a different resource for each")
    logs.start()
    paths = os.path.abspath(device_plugin_path), os.path.abspath(kubelet_dir)
    daemon.run_plugins(plugins, config.KubeletConfig(registration, *paths))


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(choices)}, not {value!r}")
