"""Finds the other instances of fastdp that serve the same resource, and asks how they stand."""

import errno
import json
import os
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from time import monotonic, time
from typing import Any, NamedTuple

from fastdp.allocations.reading import Peers
from fastdp.host.files import list_folder
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Terms
from fastdp.kubelet.sockets import family, identity, try_connect, unlink
from fastdp.parsing.names import slug

MAX_MESSAGE_BYTES = 1 << 18  # The kernel sends no longer message by default.
TIMEOUT = 0.5  # Seconds that one instance waits for another's answer.
_PREFIX = ".fastdp."  # The plugin watcher ignores names with a leading dot.
_INSTANCE, _STARTED = os.urandom(3).hex(), monotonic()


class Status(NamedTuple):
    """What an instance tells its peers, as JSON. Other releases read it, so only add fields.

    The defaults describe an instance that does not answer. Times are CLOCK_MONOTONIC.
    """

    started: float = 0.0
    offers: bool = True  # It has devices.
    works: bool = True  # It has all else that it needs to serve them.
    writing: bool = False  # It keeps the DRA slices and CDI specs.
    leaving: bool = False
    greeted: float = 0.0  # When the kubelet began to connect. Both are 0 unless it is connected.
    connected: float = 0.0
    sockets: Sequence[str] = ()  # The names of the sockets that it serves.
    held: Sequence[str] = ()  # The names of its predecessors' sockets, which must stay.

    def follows(self, other: "Status") -> bool:
        """Whether the kubelet surely took this instance after the other, and so calls this one."""
        return bool(self.connected) and self.greeted > other.connected


class Peer(NamedTuple):
    path: str
    status: Status


def peer_family(resource: str) -> str:
    """How a peer socket's name starts."""
    return f"{_PREFIX}{slug(resource)}-"


def call(path: str, message: object = None, descriptors: Sequence[int] = ()) -> object:
    """Sends one message to a peer socket, and returns the answer. Raises OSError or ValueError."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(TIMEOUT)
        connection.connect(path)
        socket.send_fds(connection, [json.dumps(message).encode()], descriptors)
        return json.loads(connection.recv(MAX_MESSAGE_BYTES))


class Neighbourhood:
    """The kubelet's directories, as one instance sees them. Any thread may look."""

    def __init__(self, resource: str, directories: Sequence[str]) -> None:
        self._directories = directories
        self._family, self._peer_family = family(resource), peer_family(resource)
        self.own_name = self._peer_family + _INSTANCE

    def is_relevant(self, name: str) -> bool:
        return name.endswith(".sock") or name.startswith(self._peer_family)

    def is_sibling(self, name: str) -> bool:
        """Whether this names a gRPC socket of any instance for the resource."""
        return name.startswith(self._family)

    def look(self, own: Callable[[], Status]) -> tuple[list[Peer], list[str]]:
        """The live peers, and the paths of the dead sockets that nobody holds. Raises OSError."""
        paths, dead = list(self._paths()), []
        ours = own()  # This comes second, so that it names every socket of ours in the listing.
        peers = self._ask(paths)
        known = socket_names([ours, *(peer.status for peer in peers)])
        for path in paths:
            name = os.path.basename(path)
            if name in known or name == self.own_name or any(path == each.path for each in peers):
                continue
            if name.startswith(f".{self._family}") and _is_new(path):
                continue  # A socket under its temporary name refuses us until it is set up.
            failure = try_connect(path)
            if failure == errno.ECONNREFUSED:
                dead.append(path)
            elif failure != errno.ENOENT and self.is_sibling(name):
                peers.append(Peer(path, Status(offers=False, sockets=[name])))
        if dead:  # A hand-over may have been under way, so ask again who holds what.
            answers = [own(), *(peer.status for peer in self._ask(paths))]
            known = socket_names(answers)
            complete = all(each.started for each in answers)
            dead = [path for path in dead if complete and os.path.basename(path) not in known]
        return peers, dead

    def remove(self, names: Collection[str]) -> None:
        for directory in self._directories:
            for name in filter(self.is_sibling, map(os.path.basename, names)):
                unlink(os.path.join(directory, name))

    def _paths(self) -> Iterator[str]:
        starts = self._family, f".{self._family}", self._peer_family
        for directory in self._directories:
            names = list_folder(directory)
            yield from (os.path.join(directory, name) for name in names if name.startswith(starts))

    def _ask(self, paths: Sequence[str]) -> list[Peer]:
        peers = []
        for path in paths:
            name = os.path.basename(path)
            if name.startswith(self._peer_family) and name != self.own_name:
                try:
                    peers.append(Peer(path, _parse(call(path))))
                except (ConnectionRefusedError, FileNotFoundError):
                    continue
                except PermissionError:  # This will last, so it must not stall an update.
                    peers.append(Peer(path, Status(offers=False)))
                except (OSError, ValueError):
                    peers.append(Peer(path, Status()))
        return peers


def describe_offers(snapshot: Snapshot, plugin: str) -> object:
    """What `offers` asks each instance for."""
    items = snapshot.placement.of_plugin(plugin)
    terms = [[each.unit.key in snapshot.withheld, each.terms.encode()] for each in items]
    return {"started": _STARTED, "terms": terms}


def offers(directories: Sequence[str]) -> Peers:
    """What the other instances offer, under any name, and what older ones are waiting to offer.

    So if two instances want one device, the older has it.
    """
    offered, serving, silent = list[Terms](), set(), set()
    for directory, name in ((each, name) for each in directories for name in list_folder(each)):
        if not name.startswith(_PREFIX) or name.endswith(f"-{_INSTANCE}"):
            continue
        plugin = name.removeprefix(_PREFIX).rpartition("-")[0]
        try:
            answer: Any = call(os.path.join(directory, name), {"offers": None})
            is_older = answer["started"] < _STARTED
            offered += [
                Terms.decode(t) for withheld, t in answer["terms"] if is_older or not withheld
            ]
            serving.update([plugin] if answer["terms"] else [])
        except (ConnectionRefusedError, FileNotFoundError, PermissionError):
            continue
        except (OSError, ValueError, LookupError, TypeError):  # It hangs, or cannot say.
            silent.add(plugin)
    return Peers(offered, serving | silent, silent)


def outclassed(ours: Status, peers: Sequence[Peer]) -> bool:
    """Whether a peer can serve the resource and we cannot. Never true of two instances at once."""
    return any(
        each.offers and not each.leaving and (not ours.offers or (each.works and not ours.works))
        for _, each in peers
    )


def socket_names(statuses: Sequence[Status]) -> set[str]:
    return {name for each in statuses for name in (*each.sockets, *each.held)}


def _is_new(path: str) -> bool:
    made, _ = identity(path) or (0, 0)
    return abs(time() - made / 1e9) < 10


def _parse(answer: object) -> Status:
    if not isinstance(answer, dict):
        raise ValueError("not a status")
    return Status(**{key: answer[key] for key in Status._fields if key in answer})
