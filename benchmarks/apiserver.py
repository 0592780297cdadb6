"""A real etcd and kube-apiserver on loopback, with nothing else of a cluster."""

import contextlib
import http.client
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path

import pytest

from fastdp.testing import Claim

from harness import free_port, until

CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"


def programs():
    """The folder in which tests/e2e/lab/cluster.sh has put them."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    lab = Path(os.environ.get("LAB_CACHE") or caches / "fastdp-lab")
    folder = Path(os.environ.get("K8S_BIN") or lab / "k8s-1.34.3/bin")
    if not all((folder / name).exists() for name in ("etcd", "kube-apiserver")):
        pytest.skip(f"no etcd and kube-apiserver in {folder}: run `make e2e` once, or set K8S_BIN")
    return folder


class RealApiServer:
    """Its processes are the node's, and end with it."""

    def __init__(self, node, folder):
        found, self._token, port = programs(), secrets.token_hex(), free_port()
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key, tokens, ca = folder / "sa.key", folder / "tokens.csv", folder / "apiserver.crt"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        node.spawn(
            [
                *(found / "etcd", "--data-dir", folder / "etcd", "--log-level=error"),
                *("--listen-client-urls", etcd, "--advertise-client-urls", etcd),
                *("--listen-peer-urls", peer),
            ]
        )
        node.spawn(
            [
                *(found / "kube-apiserver", "--etcd-servers", etcd, "--cert-dir", folder),
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
                *("--secure-port", port, "--endpoint-reconciler-type=none"),
                *("--token-auth-file", tokens, "--authorization-mode=RBAC"),
                *("--service-account-key-file", key, "--service-account-signing-key-file", key),
                "--service-account-issuer=https://kubernetes.default.svc",
                "--feature-gates=DRAPartitionableDevices=true",
                "--service-cluster-ip-range=10.96.0.0/24",
            ]
        )

        def is_ready():
            with contextlib.suppress(OSError, AssertionError):
                context = ssl.create_default_context(cafile=ca)
                self._server = http.client.HTTPSConnection("127.0.0.1", port, context=context)
                return self.call("GET", "/readyz") and self.call(
                    "GET", "/api/v1/namespaces/default"
                )

        until(is_ready, timeout=90, period=0.2)
        self.call("POST", "/api/v1/nodes", {"metadata": {"name": "n1"}})
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(ca)}
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": self._token}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.flags = ["--kubeconfig", folder / "kubeconfig", "--hostname-override", "n1"]

    def call(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        self._server.request(method, path, body and json.dumps(body), headers)
        response = self._server.getresponse()
        data = response.read()
        assert response.status < 300, data
        return data

    def allocate(self, name, device, driver="gpu.intel.com", pool="n1"):
        """Plays the scheduler."""
        request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.intel.com"}}
        wanted = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
        claim = json.loads(self.call("POST", CLAIMS, wanted))
        result = {"request": "gpu", "driver": driver, "pool": pool, "device": device}
        claim["status"] = {
            "allocation": {"devices": {"results": [result]}},
            "reservedFor": [{"resource": "pods", "name": name, "uid": f"{name}-uid"}],
        }
        self.call("PUT", f"{CLAIMS}/{name}/status", claim)
        return Claim("default", name, claim["metadata"]["uid"])
