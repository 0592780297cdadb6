"""Small real servers and files that play the API server, pod resources, and /proc."""

import contextlib
import hashlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import grpc

from fastdp.api import podresources_pb2 as pb
from fastdp.api import rpc
from fastdp.testing import Claim

FIRST, SECOND = "0000-03-00-0-0x56a0", "0000-04-00-0-0x56a0"

_HANGING_DISK = """
import errno, os, sys, time
from fastdp.cli import main
folder = sys.argv.pop(1)
WRITES = "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.chmod", "os.utime"
def hook(event, arguments):
    if event not in ("open", "os.listdir", "os.scandir", *WRITES):
        return
    if not str(arguments[event == "os.symlink"]).startswith(f"{folder}/"):
        return
    makes = event == "open" and "x" in (arguments[1] or "")
    marker = f"{folder}.hang" if makes or event in WRITES else f"{folder}.dead"
    if os.path.exists(marker):
        os.write(2, b"the disk hangs\\n")
    while os.path.exists(marker):
        time.sleep(0.01)
    if makes and os.path.exists(f"{folder}.fail"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
sys.addaudithook(hook)
main()
"""


def on_a_disk_that_can_hang(folder):
    """The command for a daemon whose writes below the folder wait while FOLDER.hang exists.

    No file can be made while FOLDER.fail exists, and reads wait while FOLDER.dead exists.
    """
    return [sys.executable, "-c", _HANGING_DISK, folder]


class PodResources:
    def __init__(self, kubelet):
        self.pods, self.calls = {}, 0
        (kubelet.root / "pod-resources").mkdir(exist_ok=True)
        service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
        self.server = grpc.server(ThreadPoolExecutor(1), [rpc.handler(service, self)])
        self.server.add_insecure_port(rpc.target(kubelet.root / "pod-resources/kubelet.sock"))
        self.server.start()

    def hold(self, pod, resource, *ids):
        devices = [pb.ContainerDevices(resource_name=resource, device_ids=[each]) for each in ids]
        container = pb.ContainerResources(name="main", devices=devices)
        self.pods[pod] = pb.PodResources(name=pod, namespace="team", containers=[container])

    def join(self, pod, claim):
        """The kubelet lists a pod's claim as soon as it knows of both, prepared or not."""
        new = pb.PodResources(name=pod, namespace="team", containers=[{"name": "main"}])
        self.pods.setdefault(pod, new).containers[0].dynamic_resources.add(claim_name=claim)

    def hold_claim(self, pod, claim, *devices, driver="gpu.intel.com"):
        resources = [pb.ClaimResource(driver_name=driver, device_name=device) for device in devices]
        held = pb.DynamicResource(claim_name=claim, claim_resources=resources)
        container = pb.ContainerResources(name="main", dynamic_resources=[held])
        self.pods[pod] = pb.PodResources(name=pod, namespace="team", containers=[container])

    def List(self, _request, _context):
        self.calls += 1
        return pb.ListPodResourcesResponse(pod_resources=list(self.pods.values()))


class Proc:
    """Processes in a fake tree's /proc. No emulated GPU writes DRM's fdinfo keys."""

    CGROUP = "0::/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{}.scope\n"

    def __init__(self, node):
        self._node = node

    def spawn(self, pid, pod, cgroup=CGROUP):
        container = hashlib.sha256(pod.encode()).hexdigest()
        self._node.touch(f"/var/log/containers/{pod}_team_main-{container}.log")
        self._node.touch(f"/proc/{pid}/cgroup").write_text(cgroup.format(container))
        for descriptor in range(3):
            self.open(pid, descriptor, "/dev/null", "pos:\t0\n")

    def open(self, pid, descriptor, target, fdinfo):
        process = self._node.tree.root / f"proc/{pid}"
        self._node.touch(f"/proc/{pid}/new").write_text(fdinfo)
        for folder in ("fd", "fdinfo"):
            (process / folder).mkdir(exist_ok=True)
        (process / "new").rename(process / f"fdinfo/{descriptor}")
        if not (process / f"fd/{descriptor}").is_symlink():
            (process / f"fd/{descriptor}").symlink_to(target)


class ApiServer:
    """Keeps objects by path. `calls` has every request that it has answered."""

    def __init__(self, directory):
        self.objects, self.calls = {}, []
        self.token, self.down, self.impostor = "one", False, False
        self.versions, self.dropped, self.revision = ["v1alpha3", "v1beta1", "v1"], [], 0
        self.lock, self.before_watch = threading.Condition(), lambda: None
        self.intercept = lambda method, path: None
        """Runs before each request, outside the lock. It may return a Retry-After for a 429."""
        self.refused, self.minor = [], 34  # The release whose rules for counters it has.
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.api = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.token_file, self.kubeconfig = directory / "token", directory / "kubeconfig"
        self.token_file.write_text(self.token)
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": self.url}}],
            "users": [{"name": "u", "user": {"tokenFile": str(self.token_file)}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.objects["/api/v1/nodes/n1"] = {"metadata": {"name": "n1", "uid": "n1-uid"}}
        self.flags = ["--kubeconfig", self.kubeconfig, "--hostname-override", "n1"]

    @property
    def url(self):
        return f"http://127.0.0.1:{self._server.server_port}"

    def use_tls(self, context, ca):
        """Call it before any client connects."""
        self._server.tls = context
        config = json.loads(self.kubeconfig.read_text())
        cluster = {"server": self.url.replace("http", "https"), "certificate-authority": str(ca)}
        config["clusters"][0]["cluster"] = cluster
        self.kubeconfig.write_text(json.dumps(config))

    def close(self):
        self.down = True
        self.touch()
        self._server.shutdown()
        self._server.server_close()

    def writes(self):
        return [call for call in self.calls if call[0] != "GET"]

    @property
    def node(self):
        return self.objects["/api/v1/nodes/n1"]

    def edit_node(self, **metadata):
        with self.lock:
            self.node["metadata"] |= metadata
            self.touch()

    def add_pod(self, name, node="n1"):
        pod = {"metadata": {"name": name, "uid": f"{name}-uid"}, "spec": {"nodeName": node}}
        self.objects[f"/api/v1/namespaces/team/pods/{name}"] = pod

    def events(self, about="n1", reason=None):
        with self.lock:
            found = [each for key, each in self.objects.items() if "/events/" in key]
        named = (each for each in found if each["involvedObject"]["name"] == about)
        return [each for each in named if reason in (None, each["reason"])]

    def slices(self):
        with self.lock:
            return [each for key, each in self.objects.items() if key.startswith("resourceslices/")]

    def devices(self):
        """Those of every slice, by name and without the padding."""
        found = (device for each in self.slices() for device in each["spec"].get("devices", ()))
        return {d["name"]: d.get("basic", d) for d in found if "padding" not in d["name"]}

    def wipe(self):
        """Deletes the slices, as a starting kubelet does."""
        with self.lock:
            for each in self.slices():
                del self.objects[f"resourceslices/{each['metadata']['name']}"]
            self.touch()

    def touch(self):
        """Tells the watches."""
        with self.lock:
            self.revision += 1
            self.lock.notify_all()

    def _gated(self, body):
        for device in (each.get("basic", each) for each in body["spec"]["devices"]):
            for field in self.dropped:
                device.pop(field, None)
        if "consumesCounters" in self.dropped:
            body["spec"].pop("sharedCounters", None)
        return body

    def _objection(self, spec):
        """The limits in Kubernetes' resource/v1/types.go, which changed with 1.35."""
        devices = [each.get("basic", each) for each in spec["devices"]]
        sets = {each["name"]: each["counters"] for each in spec.get("sharedCounters", ())}
        uses = [use for each in devices for use in each.get("consumesCounters", ())]
        if len(devices) > 64 or any(len(each) > 32 for each in sets.values()):
            return "too many devices or counters"
        if any(
            len({*each.get("attributes", ()), *each.get("capacity", ())}) > 32 for each in devices
        ):
            return "too many attributes and capacities"
        if self.minor >= 35:
            return sets and devices and "only one of sharedCounters or devices is allowed"
        is_known = all(
            use["counters"].keys() <= sets.get(use["counterSet"], {}).keys() for use in uses
        )
        return not is_known and "must reference a counter defined in the ResourceSlice"

    def _store_slice(self, body):
        metadata = body["metadata"]
        name = metadata.setdefault("name", f"{metadata.get('generateName')}{self.revision}")
        if objection := self._objection(self._gated(body)["spec"]):
            return 422, {"message": objection}
        for device in (each.get("basic", each) for each in body["spec"]["devices"]):
            for taint in device.get("taints", ()):
                taint.setdefault("timeAdded", f"{2026 + self.revision}-01-01T00:00:00Z")
        if not body["spec"]["devices"]:
            del body["spec"]["devices"]
        self.objects[f"resourceslices/{name}"] = body
        return 200, body

    def allocate(self, name, *devices, driver="gpu.intel.com", **result):
        """Plays the scheduler."""
        common = {"request": "gpu", "driver": driver, "pool": "n1"}
        results = [common | {"device": device} | result for device in devices]
        self.objects[f"namespaces/team/resourceclaims/{name}"] = {
            "metadata": {"uid": f"{name}-uid"},
            "status": {
                "allocation": {"devices": {"results": results}},
                "reservedFor": [{"resource": "pods", "name": name}],
            },
        }
        return Claim("team", name, f"{name}-uid")

    def share(self, name, device, *, pod):
        """Gives a pod a claim on a small share of the device, besides the claims that it has."""
        claim = self.allocate(name, device, shareID=name, consumedCapacity={"millicores": "10"})
        status = self.objects[f"namespaces/team/resourceclaims/{name}"]["status"]
        status["reservedFor"] = [{"resource": "pods", "name": pod, "uid": f"{pod}-uid"}]
        new = {"metadata": {"name": pod, "uid": f"{pod}-uid"}, "spec": {"resourceClaims": []}}
        spec = self.objects.setdefault(f"/api/v1/namespaces/team/pods/{pod}", new)["spec"]
        spec["resourceClaims"].append({"name": name, "resourceClaimName": name})
        return claim

    def answer(self, method, path, query, body):
        if "dryRun" in query:
            if body and (objection := self._objection(self._gated(body)["spec"])):
                return 422, {"message": objection}
            return (200, body) if body else (400, {"message": "no name"})
        if path == "/api/v1/pods":
            pods = [each for key, each in self.objects.items() if "/pods/" in key]
            return 200, {"items": pods, "metadata": {}}
        if path == "/api/v1/nodes":
            return 200, {"items": [self.node], "metadata": {"resourceVersion": self.revision}}
        if method == "PATCH" and "/events/" in path:  # Server-side apply creates what is missing.
            self.objects[path] = body
            return 200, body
        if method == "PATCH" and path == "/api/v1/nodes/n1/status":
            self.node["status"] = body["status"]
            if annotations := body["metadata"].get("annotations"):
                self.edit_node(
                    annotations=self.node["metadata"].get("annotations", {}) | annotations
                )
            return 200, self.node
        if path == "/apis/resource.k8s.io" and self.versions:
            return 200, {"versions": [{"version": each} for each in self.versions]}
        if path.startswith("/apis/resource.k8s.io/"):
            version, _, path = path.removeprefix("/apis/resource.k8s.io/").partition("/")
            if version not in self.versions:
                return 404, {"message": "no such version"}
            if method != "GET":
                self.touch()
            if path == "resourceslices" and method == "GET":
                wanted = {tuple(each.split("=")) for each in query["fieldSelector"].split(",")}
                items = [each for each in self.slices() if wanted <= _fields(each)]
                return 200, {"items": items, "metadata": {"resourceVersion": self.revision}}
            if method in ("POST", "PUT"):
                return self._store_slice(body)
        if path not in self.objects:
            return 404, {"message": "not found", "details": {"name": path.rpartition("/")[2]}}
        if method == "PATCH":
            self.objects[path]["metadata"]["labels"] = body["metadata"]["labels"]
        return 200, self.objects.pop(path) if method == "DELETE" else self.objects[path]


def opaque(kind="GpuConfig", driver="gpu.nvidia.com", requests=None, **fields):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **fields}
    return {"requests": requests, "opaque": {"driver": driver, "parameters": parameters}}


def published(api):
    """The devices by name, or None while the pool is incomplete."""
    specs = [each["spec"] for each in api.slices()]
    pools = {(spec["pool"]["generation"], spec["pool"]["resourceSliceCount"]) for spec in specs}
    if [count for _, count in pools] in ([], [len(specs)]):
        return api.devices()
    return None


def _fields(resource_slice):
    return {(f"spec.{key}", resource_slice["spec"][key]) for key in ("driver", "nodeName")}


class _Server(ThreadingHTTPServer):
    request_queue_size, tls = 128, None

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(
            connection, server_side=True
        ) if self.tls else connection, address


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        api, url = self.server.api, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if (retry_after := api.intercept(self.command, url.path)) is not None:
            self.send_response(429)
            self.send_header("Retry-After", str(retry_after))
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if "watch=true" in url.query and not api.down:
            self._watch(api, dict(parse_qsl(url.query)).get("resourceVersion"))
            return
        with api.lock:
            if api.down:
                status, reply = 503, {"message": "down"}
            elif self.headers["Authorization"] != f"Bearer {api.token}":
                api.refused.append(url.path)
                status, reply = 401, {"message": "who?"}
            else:
                status, reply = api.answer(self.command, url.path, dict(parse_qsl(url.query)), body)
                if "dryRun" not in url.query:
                    api.calls.append((self.command, url.path, body))
            data = json.dumps({} if api.impostor else {"kind": "Some", **reply}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _watch(self, api, since):
        """From no version, it tells of the slices that there are, and of no earlier deletion."""
        api.before_watch()
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        with api.lock, contextlib.suppress(OSError):
            seen = int(since) if since else None if api.slices() else api.revision
            while api.lock.wait_for(lambda: api.revision != seen, 60) and not api.down:  # noqa: B023
                seen = api.revision
                self.wfile.write(b"{}\n")

    do_PATCH = do_DELETE = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
