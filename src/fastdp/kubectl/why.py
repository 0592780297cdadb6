"""`kubectl fastdp why`: what Kubernetes says of a pod, beside what the nodes say of their GPUs."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from fastdp.kubectl import gpus, pods
from fastdp.kubectl.client import Client, Json, Refused, path_of
from fastdp.kubectl.fleet import Fleet
from fastdp.kubectl.gpus import HEALTHS, Gpu
from fastdp.kubectl.options import Options
from fastdp.kubectl.output import count, say, some, warn
from fastdp.model import Error

_SHOWN = 5  # GPUs or nodes that get a line of their own.
_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([^"']+)""")


def why(client: Client, given: Options) -> None:
    namespace, _, name = given.pod.removeprefix("pod/").removeprefix("pods/").rpartition("/")
    if not name:
        raise Error("why needs the name of a pod")
    namespace = namespace or given.namespace or client.proxy.namespace()
    pod = client.get(path_of("pods", name, namespace))
    if not (pods.devices(pod) or pod["spec"].get("resourceClaims")):
        raise Error(f"{namespace}/{name} asks for no device; see `kubectl describe pod`")
    case = _Case(client, pod)
    for line in case.on_its_node() if pod["spec"].get("nodeName") else case.unscheduled():
        say(line)


class _Case:
    def __init__(self, client: Client, pod: Json) -> None:
        self._client, self._pod, self._name = client, pod, pods.name_of(pod)
        self._spec, self._status = pod["spec"], pod.get("status", {})
        self._namespace = pod["metadata"]["namespace"]

    def on_its_node(self) -> Iterator[str]:
        node, phase, status = self._spec["nodeName"], self._status.get("phase"), self._status
        is_rejected = status.get("reason", "").startswith(("UnexpectedAdmissionError", "OutOf"))
        if is_rejected:
            yield f"{self._name} was rejected by {node}: {status.get('message')}"
            yield "It will never run. Delete it, or let the chart value deleteRejectedPods do so."
        else:
            yield f"{self._name} is {phase} on {node}."
            yield from self._waiting()
        fleet = Fleet.reporting(self._client, names=[node])
        found, wanted = list(gpus.of_fleet(fleet)), pods.devices(self._pod)
        if silence := fleet.silence(fleet.nodes[node]):
            yield f"Nothing is known of its GPUs, since {silence}."
        elif own := [g for g in found if any(h.pod == self._name for h in g.device.holders)]:
            yield from (f"It holds {gpu}, which is {_state(gpu)}." for gpu in own)
        elif is_rejected or phase == "Pending":
            theirs = [gpu for gpu in found if gpu.device.resource in wanted or gpu.device.driver]
            yield f"Now {node} has {_tally(theirs)}." if theirs else f"{node} has no such GPU now."
            yield from _ailing(theirs)

    def unscheduled(self) -> Iterator[str]:
        conditions = self._status.get("conditions", ())
        said = next((c.get("message") for c in conditions if c["type"] == "PodScheduled"), None)
        yield f"{self._name} is Pending, and has no node."
        yield f"The scheduler says: {said}" if said else "No scheduler has looked at it yet."
        fleet = Fleet.reporting(self._client)
        found = list(gpus.of_fleet(fleet))
        for resource, number in pods.devices(self._pod).items():
            yield from self._resource(resource, number, fleet, found)
        for name, entry in pods.claims(self._pod):
            yield from self._claim(name, entry, fleet, found)

    def _waiting(self) -> Iterator[str]:
        """Why its containers do not start. The kubelet puts a failed Prepare only in an Event."""
        statuses = (
            self._status.get(f"{kind}Statuses", ()) for kind in ("initContainer", "container")
        )
        waiting = [(c["name"], c["state"].get("waiting")) for each in statuses for c in each]
        for name, state in (pair for pair in waiting if pair[1]):
            reasons = filter(None, [state.get("reason"), state.get("message")])
            yield f"Its container {name} waits: {': '.join(reasons)}"
        if self._status.get("phase") == "Pending" or any(state for _, state in waiting):
            about = f"involvedObject.uid={self._pod['metadata']['uid']},type=Warning"
            try:
                path = path_of("events", namespace=self._namespace)
                events = list(self._client.items(path, fieldSelector=about))
            except Refused as error:
                warn(f"{error}, so its Events are left out")
                return
            events = [each for each in events if each.get("reason") != "FailedScheduling"]
            for event in sorted(events, key=lambda each: each.get("lastTimestamp") or "")[-3:]:
                yield f"{event.get('reason')}: {event.get('message')}"

    def _resource(self, name: str, number: int, fleet: Fleet, found: list[Gpu]) -> Iterator[str]:
        theirs = [gpu for gpu in found if gpu.device.resource == name]
        if not theirs:
            offered = sorted({gpu.device.resource for gpu in found} - {""})
            close = difflib.get_close_matches(name, offered, n=3, cutoff=0)
            yield f"It asks for {name}, which fastdp offers on no node."
            yield f"It offers {some(close)}." if close else "It offers nothing at all."
            yield from _ailing([gpu for gpu in found if gpu.device.unserved or not gpu.device.name])
            return
        drivers = {gpu.device.driver for gpu in theirs if not gpu.device.missing}
        if drivers and all(drivers) and not self._has_class_for(name):
            yield (
                f"{name} is served through DRA, by {some(sorted(drivers))}. A pod needs a claim, "
                "or a class with that extendedResourceName in the chart value dra.classes."
            )
            return
        yield f"It asks for {number} of {name}. The cluster has {_tally(theirs)}."
        yield from self._fit(number, fleet, theirs)

    def _has_class_for(self, resource: str) -> bool:
        group = pods.dra_group(self._client)
        classes = self._client.items(path_of("deviceclasses", group=group)) if group else ()
        return any(each["spec"].get("extendedResourceName") == resource for each in classes)

    def _claim(
        self, name: str | None, entry: Json, fleet: Fleet, found: list[Gpu]
    ) -> Iterator[str]:
        def find(kind: str, name: str, namespace: str = self._namespace) -> Json | None:
            return self._client.find(path_of(kind, name, namespace, group or ""))

        if not (group := pods.dra_group(self._client)):
            yield "It has a claim, but this cluster does not serve DRA."
        elif not name:
            template = entry["resourceClaimTemplateName"]
            state = (
                "has made no claim yet"
                if find("resourceclaimtemplates", template)
                else "is missing"
            )
            yield f"Its ResourceClaimTemplate {template} {state}."
        elif not (claim := find("resourceclaims", name)):
            yield f"Its ResourceClaim {name} is missing."
        elif results := pods.allocated(claim):
            devices = [f"{each['device']} of {each['pool']}" for each in results]
            yield f"Its claim {name} already has {some(devices)}, so it can run only there."
        else:
            for request in claim["spec"].get("devices", {}).get("requests", ()):
                asked = (request.get("firstAvailable") or [request.get("exactly", request)])[0]
                number, wanted = asked.get("count", 1), asked["deviceClassName"]
                if kind := find("deviceclasses", wanted, ""):
                    yield from self._request(name, number, kind, fleet, found)
                else:
                    yield f"Its claim {name} names the DeviceClass {wanted}, which is missing."

    def _request(
        self, claim: str, number: int, kind: Json, fleet: Fleet, found: list[Gpu]
    ) -> Iterator[str]:
        """Only the scheduler can evaluate a selector, but a class usually names its driver."""
        selectors = (each["cel"]["expression"] for each in kind["spec"].get("selectors", ()))
        drivers, wanted = sorted({*_DRIVER.findall(" ".join(selectors))}), kind["metadata"]["name"]
        if not (served := [gpu for gpu in found if gpu.device.driver]):
            yield f"Its claim {claim} needs the chart value dra.enabled on some node."
        elif not (theirs := [g for g in served if not drivers or g.device.driver in drivers]):
            yield f"Its claim {claim} needs {some(drivers)}, of which no node has a GPU."
        else:
            yield f"Its claim {claim} asks for {number} of {wanted}. There are {_tally(theirs)}."
            if any(gpu.device.is_divisible for gpu in theirs):
                yield "It may want a part of one, and only the scheduler knows which parts fit."
                yield from _holding(theirs)
            else:
                yield from self._fit(number, fleet, theirs, "the claim's selectors, ")

    def _fit(
        self, number: int, fleet: Fleet, theirs: list[Gpu], besides: str = ""
    ) -> Iterator[str]:
        room, size = defaultdict[str, float](float), defaultdict[str, float](float)
        for gpu in theirs:
            room[gpu.node] += gpu.room
            size[gpu.node] += gpu.device.shares if gpu.device.name else 0
        unit = " shares" if any(gpu.device.shares > 1 for gpu in theirs) else ""
        if (most := max(size.values())) < number:
            yield f"A pod's devices must be on one node, and none has over {most:g}{unit}."
        elif not (roomy := [node for node in room if room[node] >= number]):
            yield f"No node has that many free: the most is {max(room.values()):g}{unit}."
            yield from _holding(theirs)
        else:
            wanted = self._spec.get("nodeSelector", {}).items()
            roomy.sort(key=lambda node: not wanted <= fleet.nodes[node].metadata.labels.items())
            yield f"There is room on {count(len(roomy), 'node')}:"
            other = f"nothing that fastdp can see: look at {besides}affinity, CPU and memory"
            for node in roomy[:_SHOWN]:
                yield f"  {node} is ruled out by {self._objection(node) or other}"

    def _objection(self, name: str) -> str | None:
        node = self._client.get(path_of("nodes", name))
        for key, value in self._spec.get("nodeSelector", {}).items():
            if node["metadata"].get("labels", {}).get(key) != value:
                return f"the pod's nodeSelector {key}={value}"
        tolerations = self._spec.get("tolerations", ())
        for taint in node["spec"].get("taints", ()):
            is_tolerated = any(_tolerates(each, taint) for each in tolerations)
            if taint["effect"] != "PreferNoSchedule" and not is_tolerated:
                return f"its taint {taint['key']}:{taint['effect']}"
        return None


def _tolerates(toleration: Json, taint: Json) -> bool:
    is_same = all(
        toleration.get(field, taint[field]) == taint[field] for field in ("key", "effect")
    )
    is_any = toleration.get("operator") == "Exists"
    return is_same and (is_any or toleration.get("value") == taint.get("value"))


def _tally(found: Sequence[Gpu]) -> str:
    states = Counter("Free" if gpu.room else gpu.health.replace("Healthy", "Held") for gpu in found)
    order = "Free", "Held", *HEALTHS
    parts = (f"{states[each]:,} {each.lower()}" for each in order if states[each])
    return f"{count(len(found), 'GPU')} for that: {', '.join(parts)}"


def _holding(found: Sequence[Gpu]) -> Iterator[str]:
    if holders := sorted({each.pod for gpu in found for each in gpu.device.holders}):
        yield f"They are held by {some(holders)}."
    yield from _ailing(found)


def _ailing(found: Sequence[Gpu]) -> Iterator[str]:
    """The GPUs that an operator could win back."""
    lines = (f"  {g} is {_state(g)}" for g in found if g.health != "Healthy" or g.idlers)
    ailing = list(dict.fromkeys(lines))  # Those that were never seen all read the same.
    yield from ailing[:_SHOWN]
    if ailing[_SHOWN:]:
        yield f"  and {len(ailing) - _SHOWN:,} more: see `kubectl fastdp get --unhealthy --idle`"


def _state(gpu: Gpu) -> str:
    if gpu.health == "Healthy" and gpu.idlers:
        return f"left idle by {some([each.pod for each in gpu.idlers])}"
    if gpu.health == "Cordoned":
        return gpu.reason
    return gpu.health.lower() + (gpu.reason and f": {gpu.reason}")
