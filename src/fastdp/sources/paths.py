"""Device nodes by glob or USB identity, with the sets and IDs of generic-device-plugin."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fastdp.config import Group, Host, PathSpec, UsbSpec
from fastdp.model import Mount, Node, PathDevice

_USB_NODES = "/dev/bus/usb/*/*"
_CONTROL_NODE = re.compile(r"control.*|.*ctl|kfd|vfio|nvidia-(uvm.*|modeset)")


def find(group: Group, host: Host) -> Iterator[PathDevice]:
    for members in _usb_sets(group.usb, host) if group.usb else _path_sets(group.paths, host):
        yield _device(members, group.count, host)


def directories(group: Group, host: Host) -> Iterator[str]:
    """Every directory whose entries decide what `find` finds."""
    for pattern in [_USB_NODES] if group.usb else [spec.glob for spec in group.paths]:
        matches = [_resolve(path, host) for path in _glob(pattern, host)]
        yield from (each if os.path.isdir(each) else os.path.dirname(each) for each in matches)
        while re.search(r"[*?[]", pattern := os.path.dirname(pattern)):
            yield from filter(os.path.isdir, map(host.seen, _glob(pattern, host)))
        yield host.seen(pattern)


_Members = list[tuple[PathSpec, str]]


def _glob(pattern: str, host: Host) -> list[str]:
    """The host's paths, matched as Go's filepath.Glob matches them."""
    top, _, rest = pattern.lstrip("/").partition("/")
    if not rest and top in ("dev", "sys", ""):
        return [pattern]
    base, rest = (f"/{top}", rest) if top in ("dev", "sys") else ("/", pattern.lstrip("/"))
    found = glob.glob(rest.replace("[^", "[!"), root_dir=host.seen(base), include_hidden=True)
    paths = (os.path.join(base, path) for path in found if path.isprintable())
    return sorted(path for path in paths if os.path.exists(_resolve(path, host)))


def _resolve(path: str, host: Host) -> str:
    """Where this process finds what the path leads to. An absolute link is the host's, too."""
    seen = host.seen(path)
    if os.path.islink(seen) and (target := os.readlink(seen)).startswith("/dev/"):
        seen = seen if target.startswith(host.dev) else host.seen(target)
    return os.path.realpath(seen)


def _path_sets(specs: tuple[PathSpec, ...], host: Host) -> Iterator[_Members]:
    """The matches pair up by index, and a path with a limit starts over when it runs out."""
    matches = [(spec, _glob(spec.glob, host)) for spec in specs]
    matches = [(spec, paths) for spec, paths in matches if paths or not spec.optional]
    longest = max((len(paths) for _, paths in matches), default=0)
    for index in range(min([longest, *(len(paths) * spec.limit for spec, paths in matches)])):
        yield [(spec, paths[index % len(paths)]) for spec, paths in matches]


def _usb_sets(specs: tuple[UsbSpec, ...], host: Host) -> Iterator[_Members]:
    """All of a group's matches make one device."""
    plugged = sorted(_usb_devices(host))
    members = [
        (PathSpec(node, permissions="rw"), node)
        for spec in specs
        for node, vendor, product, serial in plugged
        if (vendor, product) == (spec.vendor, spec.product) and spec.serial in (None, serial)
    ]
    if members:
        yield members


def _usb_devices(host: Host) -> Iterator[tuple[str, int, int, str]]:
    for device in Path(host.sys, "bus/usb/devices").glob("*"):
        try:
            bus, number = (int((device / name).read_text()) for name in ("busnum", "devnum"))
            vendor, product = (int((device / n).read_text(), 16) for n in ("idVendor", "idProduct"))
            serial = (device / "serial").read_bytes() if (device / "serial").exists() else b""
        except (OSError, ValueError):  # an interface, or a device that is going
            continue
        node = f"/dev/bus/usb/{bus:03}/{number:03}"
        if os.path.exists(host.seen(node)):
            yield node, vendor, product, serial.decode(errors="replace").strip()


def _device(members: _Members, count: int, host: Host) -> PathDevice:
    def inside(spec: PathSpec, path: str) -> str:
        return spec.mount_path + os.path.basename(path) * spec.mount_path.endswith("/")

    paths = [path for _, path in members]
    nodes = [(spec, path) for spec, path in members if not spec.is_mount]
    own = [
        path
        for spec, path in nodes
        if spec.limit == 1 and not _CONTROL_NODE.fullmatch(os.path.basename(path))
    ]
    return PathDevice(
        "+".join(paths),
        ids=[
            hashlib.sha1(f"{replica}{''.join(paths)}".encode(), usedforsecurity=False).hexdigest()
            for replica in range(count)
        ],
        nodes=[
            Node(host.said(path), inside(spec, path), permissions=spec.permissions)
            for spec, path in nodes
        ],
        mounts=[
            Mount(host.said(path), inside(spec, path), read_only=spec.read_only)
            for spec, path in members
            if spec.is_mount
        ],
        paths=(*map(host.seen, paths), *(_resolve(path, host) for path in paths)),
        claims=frozenset(_resolve(p, host) for p in own or [p for _, p in nodes]),
    )
