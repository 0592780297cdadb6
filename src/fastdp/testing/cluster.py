"""Just enough of an API server, and of the kubelet's pod resources, for `fastdp demo`."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import grpc

from fastdp.api import podresources_pb2 as pb
from fastdp.api import rpc
from fastdp.testing.kubelet import Kubelet

NODE = "demo"


class Cluster:
    """Each pod has one ID and a controller, and ends as soon as it is evicted."""

    def __init__(self, kubelet: Kubelet, resource: str) -> None:
        self._kubelet, self._resource, self._pods = kubelet, resource, dict[str, str]()
        self.evicted: queue.Queue[str] = queue.Queue()
        self._api = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
        self._lister = grpc.server(ThreadPoolExecutor(1), [rpc.handler(service, self)])
        (kubelet.root / "pod-resources").mkdir(exist_ok=True)
        self._lister.add_insecure_port(rpc.target(kubelet.root / "pod-resources/kubelet.sock"))
        self.kubeconfig = kubelet.root / "kubeconfig"
        server = {"server": f"http://127.0.0.1:{self._api.server_port}"}
        config = {
            "current-context": NODE,
            "contexts": [{"name": NODE, "context": {"cluster": NODE, "user": NODE}}],
            "users": [{"name": NODE, "user": {}}],
            "clusters": [{"name": NODE, "cluster": server}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self) -> Self:
        self._lister.start()
        threading.Thread(target=self._api.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._lister.stop(None).wait()
        self._api.shutdown()
        self._api.server_close()

    def run_pod(self, name: str, device: str) -> list[str]:
        """Returns the nodes that it gets."""
        nodes = self._kubelet.allocate(self._resource, [device]).nodes
        self._pods = {**self._pods, name: device}
        return [node.host_path for node in nodes]

    def List(self, _request: object, _context: object) -> pb.ListPodResourcesResponse:
        reply = pb.ListPodResourcesResponse()
        for name, device in self._pods.items():
            container = reply.pod_resources.add(name=name, namespace="default").containers.add()
            container.devices.add(resource_name=self._resource, device_ids=[device])
        return reply

    def answer(self, path: str) -> dict[str, Any]:
        """Every object that is asked for exists, and every write succeeds."""
        name = path.removesuffix("/eviction").rpartition("/")[2]
        if path.endswith("/eviction"):  # A dry run has a query after that.
            self._pods = {pod: device for pod, device in self._pods.items() if pod != name}
            self.evicted.put(name)
        metadata = {"uid": name, "resourceVersion": "1", "ownerReferences": [{"controller": True}]}
        return {"kind": "Object", "metadata": metadata, "spec": {"nodeName": NODE}}


def _handler(cluster: Cluster) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(cluster.answer(self.path)).encode())

        do_POST = do_PUT = do_PATCH = do_GET

        def log_message(self, *_: Any) -> None:
            pass

    return Handler
