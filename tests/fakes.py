"""Small real servers and files that play the API server, pod resources, and /proc."""

import contextlib
import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import grpc

from fastdp.api import podresources_pb2 as pb
from fastdp.api import rpc
from fastdp.testing import Claim


class PodResources:
    def __init__(self, kubelet):
        self.pods, self.calls = {}, 0
        (kubelet.root / "pod-resources").mkdir(exist_ok=True)
        service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
        self.server = grpc.server(ThreadPoolExecutor(1), [rpc.handler(service, self)])
        self.server.add_insecure_port(rpc.target(kubelet.root / "pod-resources/kubelet.sock"))
        self.server.start()

    def hold(self, pod, resource, *ids):
        devices = [pb.HeldIds(resource=resource, ids=[each]) for each in ids]
        container = pb.Container(name="main", devices=devices)
        self.pods[pod] = pb.Pod(name=pod, namespace="team", containers=[container])

    def List(self, _request, _context):
        self.calls += 1
        return pb.ListPodsResponse(pods=list(self.pods.values()))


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
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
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

    def close(self):
        self.down = True
        self.touch()
        self._server.shutdown()
        self._server.server_close()

    def writes(self):
        return [call for call in self.calls if call[0] != "GET"]

    def slices(self):
        with self.lock:
            return [each for key, each in self.objects.items() if key.startswith("resourceslices/")]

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

    def _store_slice(self, body):
        metadata = body["metadata"]
        name = metadata.setdefault("name", f"{metadata.get('generateName')}{self.revision}")
        if len(body["spec"]["devices"]) > 64:
            return 422, {"message": "too many devices"}
        for device in (each.get("basic", each) for each in body["spec"]["devices"]):
            for field in self.dropped:
                device.pop(field, None)
            for taint in device.get("taints", ()):
                taint["timeAdded"] = "2026-01-01T00:00:00Z"
        self.objects[f"resourceslices/{name}"] = body
        return 200, body

    def allocate(self, name, *devices, driver="gpu.intel.com", **result):
        """Plays the scheduler."""
        common = {"request": "gpu", "driver": driver, "pool": "n1"}
        results = [common | {"device": device} | result for device in devices]
        self.objects[f"namespaces/team/resourceclaims/{name}"] = {
            "metadata": {"uid": f"{name}-uid"},
            "status": {"allocation": {"devices": {"results": results}}},
        }
        return Claim("team", name, f"{name}-uid")

    def answer(self, method, path, query, body):
        if path == "/api/v1/pods":
            pods = [each for key, each in self.objects.items() if "/pods/" in key]
            return 200, {"items": pods, "metadata": {}}
        if path == "/apis/resource.k8s.io" and self.versions:
            return 200, {"versions": [{"version": each} for each in self.versions]}
        if path.startswith("/apis/resource.k8s.io/"):
            version, _, path = path.removeprefix("/apis/resource.k8s.io/").partition("/")
            if version not in self.versions:
                return 404, {"message": "no such version"}
            if method != "GET":
                self.touch()
            if path == "resourceslices" and method == "GET":
                return 200, {"items": self.slices(), "metadata": {"resourceVersion": self.revision}}
            if method in ("POST", "PUT"):
                return self._store_slice(body)
        if path not in self.objects:
            return 404, {"message": "not found"}
        if method == "PATCH":
            self.objects[path]["metadata"]["labels"] = body["metadata"]["labels"]
        return 200, self.objects.pop(path) if method == "DELETE" else self.objects[path]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        api, url = self.server.api, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if "watch=true" in url.query and not api.down:
            self._watch(api, dict(parse_qsl(url.query)).get("resourceVersion"))
            return
        with api.lock:
            if api.down:
                status, reply = 503, {"message": "down"}
            elif self.headers["Authorization"] != f"Bearer {api.token}":
                status, reply = 401, {"message": "who?"}
            else:
                status, reply = api.answer(self.command, url.path, dict(parse_qsl(url.query)), body)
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
