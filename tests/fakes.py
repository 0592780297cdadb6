"""Small real servers and files that play the API server, pod resources, and /proc."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import grpc

from fastdp.api import podresources_pb2 as pb
from fastdp.api import rpc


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
        self.token, self.down = "one", False
        self.lock = threading.Condition()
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
        self._server.shutdown()
        self._server.server_close()

    def writes(self):
        return [call for call in self.calls if call[0] != "GET"]

    def answer(self, method, path, query, body):
        if path == "/api/v1/pods":
            pods = [each for key, each in self.objects.items() if "/pods/" in key]
            return 200, {"items": pods, "metadata": {}}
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
        with api.lock:
            if api.down:
                status, reply = 503, {"message": "down"}
            elif self.headers["Authorization"] != f"Bearer {api.token}":
                status, reply = 401, {"message": "who?"}
            else:
                status, reply = api.answer(self.command, url.path, dict(parse_qsl(url.query)), body)
                api.calls.append((self.command, url.path, body))
            data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PATCH = do_DELETE = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
