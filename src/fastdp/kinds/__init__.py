"""The kinds of device. Each implements `Kind`, and is imported only when it is used."""

import pkgutil

from fastdp.inventory.kind import Kind

KINDS = {
    "drm": "fastdp.kinds.drm.kind:Drm",
    "dummy": "fastdp.kinds.dummy:Dummy",
    "groups": "fastdp.kinds.paths.kind:Paths",
    "nvidia": "fastdp.kinds.nvidia.kind:Nvidia",
    "vfio": "fastdp.kinds.vfio.kind:Vfio",
}
"""By their keys in the config file."""

_WITHOUT_KEY = {
    "monitoring": "fastdp.kinds.monitoring:Monitoring",
    "custom": "fastdp.kinds.custom:Custom",
}


def load(name: str) -> type[Kind]:
    kind: type[Kind] = pkgutil.resolve_name((KINDS | _WITHOUT_KEY)[name])
    return kind
