"""The ways to reach the API server."""

import json
import socket
import sys

import psutil
import pytest

from fastdp.cluster.api import Api, ApiError

from certificates import in_a_pod
from harness import I915, until

NODE = "/api/v1/nodes/n1"


def with_user(api, user):
    config = json.loads(api.kubeconfig.read_text())
    config["users"][0]["user"] = user
    api.kubeconfig.write_text(json.dumps(config))
    return Api(str(api.kubeconfig))


def plugin(script):
    version = "client.authentication.k8s.io/v1beta1"
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}}


@pytest.mark.usefixtures("uevents")  # It skips the test where there are no user namespaces.
def test_a_pod_follows_its_token_and_needs_no_client_library(node, api, tmp_path):
    def count():
        return api.node["metadata"].get("labels", {}).get(f"{I915}.count")

    node.tree.plug()
    node.command = [sys.executable, "-X", "importtime", "-m", "fastdp"]
    daemon = node.start("--dra", "--node-labels=", under=in_a_pod(api, tmp_path / "account"))
    until(lambda: count() == "1" and api.slices())
    api.token = "two"
    api.token_file.write_text("two")
    node.tree.plug()
    until(lambda: count() == "2")
    modules = {line.rpartition("|")[2].strip() for line in daemon.log.splitlines()}
    assert "http.client" in modules
    assert not modules & {"lightkube", "httpx2", "yaml", "asyncio"}


def test_a_token_in_the_file(api):
    assert with_user(api, {"token": "one"}).get(NODE)["metadata"]["name"] == "n1"


def test_a_credential_plugin_runs_again_only_once_its_token_is_refused(api, tmp_path):
    answer = f"""printf '{{"status": {{"token": "%s"}}}}' "$(cat {api.token_file})" """
    client = with_user(api, plugin(f"echo >>{tmp_path}/runs; {answer}"))
    client.get(NODE), client.get(NODE)
    api.token = "two"
    api.token_file.write_text("two")
    client.get(NODE), client.get(NODE)
    assert (tmp_path / "runs").read_text() == "\n\n"
    api.token = "three"
    with pytest.raises(ApiError, match="401"):
        client.get(NODE)


def test_a_credential_plugin_that_fails_is_an_outage(api):
    with pytest.raises(ApiError, match="no login") as caught:
        with_user(api, plugin("echo no login >&2; exit 1")).get(NODE)
    assert caught.value.may_pass


def test_a_connection_is_kept_until_the_server_closes_it(api):
    def served():
        port, ours = int(api.url.rpartition(":")[2]), psutil.Process().net_connections()
        return [each for each in ours if each.raddr and each.laddr.port == port]

    client = Api(str(api.kubeconfig))
    client.get(NODE)
    (first,) = served()
    with pytest.raises(ApiError, match="404"):
        client.get("/api/v1/nodes/other")
    client.get(NODE)
    assert served() == [first]
    with socket.fromfd(first.fd, first.family, first.type) as its_end:
        its_end.shutdown(socket.SHUT_RDWR)
    assert client.get(NODE)["metadata"]["name"] == "n1"
