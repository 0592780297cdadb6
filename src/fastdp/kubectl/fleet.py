"""Reads the nodes' reports, and judges which of them can still be believed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from fastdp.kubectl.client import Client, Metadata, Refused, Row, path_of
from fastdp.kubectl.output import age, warn
from fastdp.model import Error
from fastdp.report import ANNOTATION, POD_LABEL, Report

NODES = path_of("nodes")
NEEDS_REPORT = "the chart value nodeReport.enabled (--node-report)"
_STALE = 360  # Seconds. A daemon renews its report every 300.
_STATUS_LAG = 15  # Seconds by which a new pod's status may lag behind its first report.
_UNFAILED = ("Pending", "ContainerCreating", "PodInitializing", "Running")
_POD = re.compile(r"([a-z0-9][-a-z0-9]{0,62})/[a-z0-9][-.a-z0-9]*")
_DECODER = msgspec.json.Decoder(Report)


class Node(NamedTuple):
    metadata: Metadata
    status: str  # As `kubectl get nodes` has it, such as Ready,SchedulingDisabled.
    report: Report | None
    problem: str = ""  # Why its annotation cannot be read.

    @classmethod
    def of(cls, row: Row) -> "Node":
        metadata = row.object.metadata if row.object else Metadata(row.cells[0])
        text, status = metadata.annotations.get(ANNOTATION), str(row.cells[1])
        try:
            return cls(metadata, status, None if text is None else _DECODER.decode(text))
        except (msgspec.MsgspecError, RecursionError) as error:
            return cls(metadata, status, None, f"its report is damaged: {error}")

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def is_ready(self) -> bool:
        return "Ready" in self.status.split(",")

    @property
    def namespace(self) -> str:
        """That of its daemon's pod, if it names one."""
        found = self.report and _POD.fullmatch(self.report.pod)
        return found[1] if found else ""


class DaemonPod(NamedTuple):
    name: str
    node: str
    state: str  # Empty if it is running and ready.
    may_be_new: bool  # Nothing shows that it has ever failed.

    @classmethod
    def of(cls, namespace: str, row: Row) -> "DaemonPod":
        name, ready, status, restarts, _, _, node = map(str, row.cells[:7])
        state = (
            status if status != "Running" else "" if len({*ready.split("/")}) < 2 else "not ready"
        )
        return cls(f"{namespace}/{name}", node, state, restarts == "0" and status in _UNFAILED)


class Fleet:
    def __init__(self, client: Client, selector: str = "", names: Sequence[str] = ()) -> None:
        """Takes one list of nodes, and one of fastdp's pods. A crash shows first in those."""
        self._client, self.nodes = client, dict[str, Node]()
        self._pods: dict[str, dict[str, DaemonPod]] = {}  # By node and name.
        self.watches: dict[str, tuple[str, dict[str, str]]] = {}
        """Where each list came from, by the pods' namespace. The nodes' has none."""
        only = names[0] if len(names) == 1 else ""
        query = {"labelSelector": selector, "fieldSelector": only and f"metadata.name={only}"}
        self._names = set(names)
        self._list("", query)
        for name in (name for name in names if name not in self.nodes):
            raise Error(f'nodes "{name}" not found')
        query = {"labelSelector": POD_LABEL, "fieldSelector": only and f"spec.nodeName={only}"}
        self._namespaces = {"", *(node.namespace for node in self.nodes.values())}
        for namespace in sorted(self._namespaces - {""}):
            try:
                self._list(namespace, {**query, "includeObject": "None"})
            except Refused as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                warn(f"{error}, so a fastdp that has stopped shows only after {age(_STALE)}")

    @classmethod
    def reporting(cls, client: Client, selector: str = "", names: Sequence[str] = ()) -> "Fleet":
        """Raises Error if there are nodes, and none has a report."""
        fleet = cls(client, selector, names)
        if fleet.nodes and not any(node.report or node.problem for node in fleet.nodes.values()):
            which = f"{names[0]} has no" if len(names) == 1 else "no node has a"
            raise Error(f"{which} report: it takes a running fastdp with {NEEDS_REPORT}")
        return fleet

    def note(self, namespace: str, row: Row, is_gone: bool = False) -> str:
        """Takes a row of that namespace's list. Returns the name of the node that it is about."""
        if namespace:
            pod = DaemonPod.of(namespace, row)
            pods = self._pods.setdefault(pod.node, {})
            pods[pod.name] = pod
            if is_gone:
                del pods[pod.name]
            return pod.node
        node = Node.of(row)
        self.nodes[node.name] = node
        if is_gone or (self._names and node.name not in self._names):
            del self.nodes[node.name]
        return node.name

    def served(self) -> Iterator[Node]:
        return filter(self.is_served, self.nodes.values())

    def is_served(self, node: Node) -> bool:
        """Whether it has a report, or should have."""
        return bool(node.report or node.problem or self._pods.get(node.name))

    def lacks_pods_of(self, name: str) -> bool:
        """Whether that node's daemon is in a namespace that was not known at first."""
        return name in self.nodes and self.nodes[name].namespace not in self._namespaces

    def silence(self, node: Node) -> str:
        """Why nothing is known of the node's GPUs now. Empty if its report can be believed."""
        pods = self._pods.get(node.name, {})
        if not (report := node.report):
            states = (f"; {pod.name} is {pod.state}" for pod in pods.values() if pod.state)
            return node.problem or f"fastdp has made no report{next(states, '')}"
        if not node.is_ready:
            return f"the node is {node.status.partition(',')[0]}"
        seconds = self._client.now() - report.time
        if node.namespace and node.namespace in self.watches:
            if not (pod := pods.get(report.pod)):
                return f"fastdp's pod is gone, and no other with {NEEDS_REPORT} has reported"
            if pod.state and not (pod.may_be_new and seconds < _STATUS_LAG):
                return f"fastdp's pod {pod.name} is {pod.state}"
        if seconds < -_STALE:
            return f"the node's clock is {age(-seconds)} ahead"
        return f"fastdp has been silent for {age(seconds)}" if seconds > _STALE else ""

    def _list(self, namespace: str, query: dict[str, str]) -> None:
        rows, version = self._client.table(self.path(namespace), **query)
        self.watches[namespace] = version, query
        for row in rows:
            self.note(namespace, row)

    @staticmethod
    def path(namespace: str) -> str:
        return path_of("pods", namespace=namespace) if namespace else NODES


def lacking(nodes: Iterable[Node], feature: str) -> list[str]:
    return [node.name for node in nodes if node.report and feature not in node.report.features]
