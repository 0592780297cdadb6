"""An operator's day with `kubectl fastdp` alone, installed from a wheel outside the checkout."""

import json
import os
from pathlib import Path

import pytest

from claims import plug, slices
from harness import I915
from sensors import put
from workloads import create, running


@pytest.mark.parametrize("dra", [False, True], ids=["device-plugin", "dra"])
def test_find_a_failed_gpu_drain_it_return_it_and_uninstall(cluster, dra):
    node, gpus = os.environ["NODE_NAME"], {gpu.name: gpu for gpu in (plug(cluster), plug(cluster))}
    for gpu in gpus.values():
        put(gpu, hwmon__hwmon0__temp1_input=50_000)
    cluster.install(
        nodeReport={"enabled": True},
        heal={"means": ["evict"]},
        telemetry={"enabled": True, "period": "1s"},
        query={"expose": True},
        nodeLabels={"enabled": True},
        dra={"enabled": dra},
        cdi={"enabled": True},
        # Healing leaves the pods of a hot GPU alone, so moving them is up to the operator.
        args=["--health-management", "--health-period=100ms", "--health-hold-down=100ms"],
    )
    create(cluster, "Deployment", "web", dra)
    web = running(cluster, "web")
    (held,) = cluster.until(
        lambda: json.loads(cluster.fastdp("get", "-ojson", "-ndefault"))["items"]
    )
    put(gpus[held["name"]], hwmon__hwmon0__temp1_input=120_000)

    row = cluster.until(lambda: cluster.fastdp("get", "--unhealthy", "--no-headers")).split()
    name = held["name"]
    assert row[:2] == [node, name]
    assert row[3:6] == ["Unhealthy", "1/1", f"default/{web}"]
    assert f"It holds {node}/{name}, which is unhealthy" in cluster.fastdp("why", web)
    cluster.until(lambda: "120C" in cluster.fastdp("top"))
    (spare,) = gpus.keys() - {name}
    cluster.fastdp("cordon", node, spare)  # So the next pod has nowhere to go.
    assert cluster.fastdp("drain", node, name, "--reason=fan").endswith(f"{name} drained\n")
    others = (each for each in cluster.get("pods")["items"] if each["metadata"]["name"] != web)
    assert [each["status"]["phase"] for each in others] == ["Pending"]
    cluster.fastdp("uncordon", node, spare)
    assert json.loads(cluster.fastdp("describe", node, name, "-ojson"))["holders"] == []
    assert f"evicted default/{web}" in cluster.fastdp("describe", node, name)
    moved = running(cluster, "web", besides=web)

    put(gpus[name], hwmon__hwmon0__temp1_input=50_000)
    assert cluster.fastdp("uncordon", node, name) == f"{node}/{name} uncordoned\n"
    cluster.until(lambda: name in cluster.fastdp("get", "--free"))

    with pytest.raises(AssertionError, match=f"nothing is removed.* 1 pod: default/{moved}"):
        cluster.fastdp("uninstall", "-n", "kube-system")
    cluster.fastdp("cordon", node, name)  # So it still runs, and there is an annotation to remove.
    assert f"{I915}.count" in cluster.get("node", node)["metadata"]["labels"]
    cluster.kubectl("delete", "deployment", "web", "--wait=false")
    cluster.kubectl("wait", "--for=delete", f"pod/{moved}")
    assert cluster.fastdp("uninstall", "-n", "kube-system").endswith("1 node cleaned\n")

    found = cluster.get("node", node)
    assert "fastdp" not in str(found["metadata"]["annotations"])
    assert "intel" not in str(found["metadata"]["labels"])
    assert "DevicesUnhealthy" not in str(found["status"]["conditions"])
    assert not any([cluster.plugin_pods(), slices(cluster), cluster.helm("list", "-q")])
    assert "fastdp" not in cluster.kubectl("get", "configmaps", "-n", "kube-system")
    assert [*Path("/var/lib/fastdp").iterdir(), *Path("/var/run/cdi").iterdir()] == []
    cluster.kubectl("delete", "resourceclaimtemplates", "--all")
