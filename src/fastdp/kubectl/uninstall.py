"""`kubectl fastdp uninstall`. Its plan is kept in a ConfigMap, so that it can be run again."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor

from fastdp.kubectl import pods
from fastdp.kubectl.client import PARALLEL, Client, Json, path_of
from fastdp.kubectl.errands import Errands, template
from fastdp.kubectl.fleet import NODES, Node
from fastdp.kubectl.options import Options
from fastdp.kubectl.output import count, say, some, warn
from fastdp.model import Error
from fastdp.report import ANNOTATION, CORDON, DRAIN, REQUEST

_PLAN = "plan-v1.json"
_TERMS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
_HELMS_FLAGS = {
    "--kubeconfig": "--kubeconfig",
    "--context": "--kube-context",
    "--as": "--kube-as-user",
    "--as-group": "--kube-as-group",
}


def uninstall(client: Client, given: Options) -> None:
    try:
        _Uninstall(client, given).run()
    except KeyboardInterrupt:
        warn("interrupted: run this again to finish")
        raise


class _Uninstall:
    def __init__(self, client: Client, given: Options) -> None:
        self._client, self._release, self._timeout = client, given.release, given.timeout
        self._namespace = given.namespace or client.proxy.namespace()
        self._plan_name = f"{given.release}-uninstall"
        self._errands = Errands(client, self._namespace, given.release, given.timeout)

    def run(self) -> None:
        nodes = {node.name: node for node in map(Node.of, self._client.table(NODES)[0])}
        ready = {name for name, node in nodes.items() if node.is_ready}
        if daemon_set := self._client.find(self._daemon_set(self._release)):
            plan = self._remove_release(daemon_set, ready)
        elif stored := self._client.find(self._path("configmaps", self._plan_name)):
            plan = json.loads(stored["data"][_PLAN])
        else:
            where = f"{self._release} in the namespace {self._namespace}"
            raise Error(f"there is no DaemonSet {where}: check both, or install it again first")
        todo = set(plan["nodes"]) & nodes.keys()
        self._await_daemons(plan["selectors"], todo & ready)
        # A pod may have got a GPU between the first look and the end of the daemon.
        self._refuse_if_needed(todo & ready, set(plan["plugins"]), "its files are still needed by")
        left = dict.fromkeys(todo - ready, "it is not Ready")
        left |= _failures(_each(lambda name: self._clean(nodes[name], plan), todo & ready))
        self._errands.sweep()
        if left:
            self._store(plan | {"nodes": sorted(left)})
            raise Error(f"run this again to finish {some(_lines(left), '; ')}")
        self._client.delete(self._path("configmaps", self._plan_name))
        say(f"{self._release} uninstalled, and {count(len(todo), 'node')} cleaned")

    def _remove_release(self, daemon_set: Json, ready: Set[str]) -> Json:
        is_helms = "meta.helm.sh/release-name" in daemon_set["metadata"].get("annotations", ())
        if is_helms and json.loads(self._helm("get", "metadata", "-ojson"))["chart"] != "fastdp":
            raise Error(
                f"the release {self._release} is of another chart, which only includes fastdp"
            )
        mps = self._client.find(self._daemon_set(f"{self._release}-mps"))
        if mps and mps["spec"]["template"]["spec"]["containers"][0]["name"] != "mps":
            mps = None  # It is another release, whose own name ends in -mps.
        daemon_sets, pod = [*filter(None, [mps]), daemon_set], template(daemon_set, mps)
        selectors = [_selector(each["spec"]["selector"]) for each in daemon_sets]
        nodes = self._daemons(selectors)
        found = _each(lambda name: self._errands.run(pod, name, "list"), nodes & ready)
        if failures := _failures(found):
            why = some(_lines(failures), "; ")
            raise Error(f"cannot tell what pods need ({why}): roll back, or use `helm uninstall`")
        plugins = {
            name for each in found.values() if isinstance(each, dict) for name in each["plugins"]
        }
        self._refuse_if_needed(nodes, plugins, "nothing is removed, since it is still needed by")
        if unasked := nodes - ready:
            why = f"{some(sorted(unasked))} cannot be asked, and has devices in use by"
            self._refuse_if_needed(unasked, None, f"nothing is removed, since {why}")
        plan = {
            "pod": pod,
            "selectors": selectors,
            "nodes": sorted(nodes),
            "plugins": sorted(plugins),
        }
        self._store(plan)
        if is_helms:
            self._helm("uninstall")
        for each in daemon_sets:
            self._client.delete(self._daemon_set(each["metadata"]["name"]))
        say(f"{'release' if is_helms else 'daemonset'} {self._release} deleted")
        return plan

    def _helm(self, *words: str) -> str:
        if not shutil.which("helm"):
            raise Error("Helm installed it, and helm is not on the PATH")
        command = ["helm", *words, f"--namespace={self._namespace}"]
        for flag, _, value in (each.partition("=") for each in self._client.proxy.flags):
            if flag not in _HELMS_FLAGS:  # Helm could otherwise act on another cluster.
                raise Error(f"{flag} does not go with uninstall: use a context")
            command.append(f"{_HELMS_FLAGS[flag]}={value}")
        done = subprocess.run([*command, "--", self._release], capture_output=True, text=True)
        if done.returncode:
            raise Error(f"helm {words[0]}: {done.stderr.strip()}")
        return done.stdout

    def _refuse_if_needed(self, nodes: Set[str], plugins: Set[str] | None, refusal: str) -> None:
        if needy := sorted(_holders(self._client, nodes, plugins)):
            raise Error(f"{refusal} {count(len(needy), 'pod')}: {some(needy)}")

    def _daemons(self, selectors: Iterable[str]) -> set[str]:
        """The nodes that have a pod of the release."""
        lists = (self._client.items(self._path("pods"), labelSelector=each) for each in selectors)
        return {pod["spec"].get("nodeName", "") for found in lists for pod in found} - {""}

    def _await_daemons(self, selectors: Iterable[str], nodes: Set[str]) -> None:
        deadline = time.monotonic() + self._timeout
        while left := sorted(self._daemons(selectors) & nodes):
            if time.monotonic() > deadline:
                raise Error(f"fastdp's pods have yet to end on {some(left)}: run this again")
            time.sleep(0.5 + len(left) / 500)

    def _clean(self, node: Node, plan: Json) -> Json:
        """Each step can be done twice."""
        client, path = self._client, path_of("nodes", node.name)
        if (found := self._errands.run(plan["pod"], node.name, "delete"))["running"]:
            warn(f"another fastdp runs on {node.name}, so all is left there as it is")
            return {}
        drivers = [name for name in {*plan["plugins"], *found["plugins"]} if "/" not in name]
        for driver in drivers if (group := drivers and pods.dra_group(client)) else ():
            about = f"spec.driver={driver},spec.nodeName={node.name}"
            client.delete(path_of("resourceslices", group=str(group)), fieldSelector=about)
        # An apply that lists no label removes exactly those that fastdp has set.
        bare = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name}}
        metadata = client.get(path)["metadata"]
        if any(each.get("manager") == "fastdp" for each in metadata.get("managedFields", ())):
            client.send("PATCH", path, bare, fieldManager="fastdp")
        ours = ANNOTATION, CORDON, DRAIN, REQUEST
        annotations = {key: None for key in metadata.get("annotations", ()) if key.startswith(ours)}
        conditions = [{"type": "DevicesUnhealthy", "$patch": "delete"}]
        patch = {"metadata": {"annotations": annotations}, "status": {"conditions": conditions}}
        client.send("PATCH", f"{path}/status", patch)
        return {}

    def _store(self, plan: Json) -> None:
        body: Json = {"apiVersion": "v1", "kind": "ConfigMap", "data": {_PLAN: json.dumps(plan)}}
        body["metadata"] = {"name": self._plan_name}
        path = self._path("configmaps", self._plan_name)
        self._client.send("PATCH", path, body, fieldManager="kubectl-fastdp", force="true")

    def _daemon_set(self, name: str) -> str:
        return path_of("daemonsets", name, self._namespace, "apps/v1")

    def _path(self, kind: str, name: str = "") -> str:
        return path_of(kind, name, self._namespace)


def _selector(selector: Json) -> str:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", ()):
        terms.append(_TERMS[each["operator"]].format(each["key"], ",".join(each.get("values", ()))))
    return ",".join(terms)


def _holders(client: Client, nodes: Set[str], plugins: Set[str] | None) -> Iterator[str]:
    """The pods there that have a device, or soon will. If `plugins` is None, any device counts."""

    def is_ours(name: str) -> bool:
        return plugins is None or name in plugins

    has_drivers = plugins is None or any("/" not in name for name in plugins)
    group = has_drivers and pods.dra_group(client)
    claims = client.items(path_of("resourceclaims", group=group)) if group else ()
    ours = {pods.name_of(c) for c in claims if any(is_ours(r["driver"]) for r in pods.allocated(c))}
    alive = "status.phase!=Succeeded,status.phase!=Failed"
    for pod in client.items(path_of("pods"), fieldSelector=alive, limit="500"):
        claimed = {f"{pod['metadata']['namespace']}/{name}" for name, _ in pods.claims(pod)}
        if pod["spec"].get("nodeName") in nodes and (
            any(map(is_ours, pods.devices(pod))) or claimed & ours
        ):
            yield pods.name_of(pod)


def _each(work: Callable[[str], Json], nodes: Iterable[str]) -> dict[str, Json | Error]:
    def attempt(node: str) -> Json | Error:
        try:
            return work(node)
        except Error as error:
            return error

    with ThreadPoolExecutor(PARALLEL) as pool:
        return dict(zip(names := sorted(nodes), pool.map(attempt, names), strict=True))


def _failures(results: Mapping[str, Json | Error]) -> dict[str, str]:
    return {node: str(each) for node, each in results.items() if isinstance(each, Error)}


def _lines(reasons: Mapping[str, str]) -> list[str]:
    return [f"{node}: {why}" for node, why in sorted(reasons.items())]
