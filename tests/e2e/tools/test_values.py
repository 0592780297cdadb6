"""What the chart renders for each value."""

import re

import pytest
import yaml

from harness import REPO
from rendering import CHART, helm, render, render_all

PLUGINS, REGISTRY = "/var/lib/kubelet/device-plugins", "/var/lib/kubelet/plugins_registry"
WATCH = {"get nodes", "list nodes", "watch nodes"}
EVENTS = {"create events", "patch events"}
ON = {"enabled": True}


def pod_of(rendered):
    return rendered["DaemonSet"]["spec"]["template"]["spec"]


def container_of(**values):
    return pod_of(render(**values))["containers"][0]


def host_paths(rendered):
    return {each["hostPath"]["path"] for each in pod_of(rendered)["volumes"] if "hostPath" in each}


def test_the_defaults_are_the_plain_manifest_with_no_token_and_no_capability():
    rendered = render()
    assert rendered == {"DaemonSet": yaml.safe_load((REPO / "deploy/daemonset.yaml").read_text())}
    pod = pod_of(rendered)
    assert pod["automountServiceAccountToken"] is False
    assert pod["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_the_values_in_the_manual_render():
    known, pages = yaml.safe_load((CHART / "values.yaml").read_text()), REPO.glob("docs/*.md")
    texts = (t for page in pages for t in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S))
    # A config file and a container have the key `resources` too.
    maps = (each for each in map(yaml.safe_load, texts) if isinstance(each, dict))
    blocks = [each for each in maps if each.keys() <= known.keys() - {"resources"}]
    assert len(blocks) > 8
    for values in blocks:
        assert render_all(**values) != render_all()


def test_lint():
    helm("lint", "--strict", CHART)
    features = "events", "nodeCordons", "dra", "usage", "podMonitor", "prometheusRule", "dashboard"
    helm(
        "lint", "--strict", CHART, values=dict.fromkeys(features, ON) | {"query": {"expose": True}}
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"usage": {"enabeld": True}}, "enabeld"),
        ({"dra": {"shareMode": True}}, r"need dra\.enabled"),
        ({"dra": {"classes": {"a": {"extendedResourceName": "i915"}}}}, "extendedResourceName"),
        ({"podMonitor": ON}, r"needs query\.expose"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"config": {"resources": [{"drm": {"device_ids": ["56a0", 0x0BD5]}}]}}, "quotes.*3029"),
        ({"config": {"resources": [{"nodeSelector": {"a": "b", "c": True}}]}}, "quotes.*true"),
        ({"config": {"resources": [{"extra": {"env": {"A": 7}}}]}}, "quotes.*7"),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 1}}}, "not both"),
        ({"updateStrategy": {"rollingUpdate": {"maxUnavaliable": 1}}}, "maxUnavaliable"),
        ({"image": {"repository": "a.io:5000/fastdp:1"}}, "put the tag in image.tag"),
        ({"args": ["--version"]}, "would exit at once"),
        ({"args": ["--node-report"]}, r"nodeReport\.enabled instead"),
        ({"telemetry": {"idleAfter": "half an hour"}}, "idleAfter"),
        ({"prometheusRule": {"dcgmNames": True}}, r"needs prometheusRule\.enabled"),
        ({"args": ["--heal=evict"]}, r"heal\.means instead"),
        ({"heal": {"dryRun": True}}, r"needs heal\.means"),
        ({"heal": {"means": ["evict"]}, "dra": ON | {"evict": True}}, "takes the place"),
        ({"enforce": {"means": ["mps"]}, "nvidia": ON}, r"mps needs dra\.shareMode"),
        ({"mps": ON}, r"MPS needs nvidia\.enabled"),
        ({"nvidia": ON | {"migStrategy": "dynamic"}}, r"dynamic needs dra\.enabled"),
        ({"args": ["--usage"]}, r"usage\.enabled instead"),
        ({"env": [{"name": "FASTDP_STATE_DIR", "value": "/x"}]}, "stateDir instead"),
        ({"dra": ON | {"classes": {"a.amd.com": "device.capacity['gpu.intel.com']"}}}, "reads"),
        ({"query": ON | {"port": 8081}}, "must differ"),
        ({"args": ["--dra"]}, r"dra\.enabled instead of --dra"),
        ({"args": ["--probe-port", "1"]}, "probePort instead"),
        ({"args": ["-state-dir=/x"]}, "stateDir instead"),
        ({"podSecurityContext": {"runAsNonRoot": True}}, "must run as root"),
        ({"resources": {"limits": {"memory": "20Mi"}}}, "20Mi is too little"),
        ({"resources": {"limits": {"memory": 128}}}, "128 is too little"),
        ({"resources": {"limit": {}}}, "limit"),
        ({"config": "a: b", "configFiles": {"config.yaml": "x"}}, "the file that config makes"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(AssertionError, match=message):
        render(**values)


@pytest.mark.parametrize(
    ("values", "rights"),
    [
        ({"cdi": ON}, set()),
        ({"query": ON}, set()),
        ({"nodeLabels": ON}, {"get nodes", "patch nodes"}),
        ({"deleteRejectedPods": True}, {"list pods", "delete pods"}),
        ({"events": ON}, EVENTS | {"get nodes", "get pods", "patch nodes/status"}),
        ({"nodeCordons": ON}, EVENTS | WATCH),
        ({"nodeReport": ON}, EVENTS | WATCH | {"get pods", "patch nodes/status"}),
        (
            {"heal": {"means": ["evict"]}},
            EVENTS
            | WATCH
            | {"get pods", "list pods", "create pods/eviction", "patch nodes/status"},
        ),
        ({"config": {"resources": [{"nodeSelector": {"a": "b"}}]}}, WATCH),
        ({"config": "devices:\n- node_selector: {a: b}"}, WATCH),
        ({"config": "devices: [{nodeSelector: {a: b}}, {]"}, WATCH),
        ({"config": "devices: [] # nodeSelector: {a: b}"}, set()),
    ],
)
def test_each_feature_adds_only_what_it_needs(values, rights):
    rendered = render(**values)
    assert host_paths(rendered) == host_paths(render())
    rules = rendered.get("ClusterRole", {}).get("rules", [])
    assert {
        f"{v} {r}" for rule in rules for r in rule["resources"] for v in rule["verbs"]
    } == rights
    pod = pod_of(rendered)
    (container,) = pod["containers"]
    assert pod["automountServiceAccountToken"] == bool(rights)
    assert ("NODE_NAME" in [each["name"] for each in container["env"]]) == bool(rights)
    assert ("ValidatingAdmissionPolicyBinding" in rendered) == bool(rights)
    assert "hostPID" not in pod
    assert len(container["ports"]) == 1


def test_the_policy_can_be_left_out():
    assert "ValidatingAdmissionPolicy" not in render(events=ON, admissionPolicy={"enabled": False})
    assert "ValidatingAdmissionPolicy" not in render("--kube-version=1.29.9-gke.1", events=ON)


@pytest.mark.parametrize("values", [{}, {"dra": ON}, {"registration": "watcher"}])
def test_both_apis_can_always_be_served(values):
    assert host_paths(render(**values)) >= {REGISTRY, PLUGINS, "/var/run/cdi"}


def test_the_config_reaches_the_file_as_it_was_given():
    def file(config):
        return render(config=config)["ConfigMap"]["data"]["config.yaml"]

    text = "# {{ .Values }}\nresources: {name: a.b/c, drm: {device_ids: 0x0bd5}}\n\n"
    assert file(text) == text
    as_map = {"resources": [{"name": "a.b/c", "drm": {"device_ids": ["0x0bd5"]}, "shares": 10**6}]}
    assert yaml.safe_load(file(as_map)) == as_map


@pytest.mark.parametrize(
    ("values", "request_", "limit"),
    [
        ({"events": ON}, "55Mi", "130Mi"),
        ({"dra": ON, "usage": ON, "auto": True}, "100Mi", "220Mi"),
        ({"events": ON, "resources": {"requests": {"memory": "70Mi"}}}, "70Mi", "130Mi"),
        ({"resources": {"requests": {"memory": "0.5Gi"}}}, "0.5Gi", "512Mi"),
        ({"events": ON, "resources": {"limits": {"memory": "50Mi"}}}, "50Mi", "50Mi"),
        ({"events": ON, "resources": {"limits": None}}, "55Mi", None),
    ],
)
def test_memory_follows_the_features(values, request_, limit):
    resources = container_of(**values)["resources"]
    assert resources["requests"] == {"cpu": "10m", "memory": request_}
    assert resources.get("limits", {}).get("memory") == limit


def test_the_pod_can_be_shaped():
    digest = f"sha256:{'0' * 64}"
    objects = render_all(
        image={"digest": digest},
        updateStrategy={"type": "OnDelete"},
        priorityClassName="",
        runtimeClassName="crun",
        labels={"team": "gpu", "app.kubernetes.io/name": "other"},
        podLabels={"tier": "node"},
        stateDir="/state",
        env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}],
        securityContext={"seLinuxOptions": {"type": "spc_t"}, "readOnlyRootFilesystem": False},
        podSecurityContext={"supplementalGroups": [44]},
        nvidia=ON | {"hostAccess": False},
        dra=ON,
    )
    labels = {"team": "gpu", "app.kubernetes.io/name": "fastdp"}
    assert all(each["metadata"]["labels"] == labels for each in objects)
    (spec,) = (each["spec"] for each in objects if each["kind"] == "DaemonSet")
    assert spec["updateStrategy"] == {"type": "OnDelete"}
    assert spec["selector"] == {"matchLabels": {"app.kubernetes.io/name": "fastdp"}}
    assert spec["template"]["metadata"]["labels"] == labels | {"tier": "node"}
    pod = spec["template"]["spec"]
    assert "priorityClassName" not in pod
    assert pod["runtimeClassName"] == "crun"
    assert pod["securityContext"] == {"supplementalGroups": [44]}
    (container,) = pod["containers"]
    assert container["image"] == f"localhost/fastdp@{digest}"
    assert [(each["name"], each["value"]) for each in container["env"] if "value" in each] == [
        ("FASTDP_STATE_DIR", "/state"),
        ("NVIDIA_DRIVER_CAPABILITIES", "utility"),
        ("NVIDIA_VISIBLE_DEVICES", "0"),
    ]
    assert container["securityContext"] == container_of()["securityContext"] | {
        "seLinuxOptions": {"type": "spc_t"},
        "readOnlyRootFilesystem": False,
    }


def test_device_classes():
    def classes(**dra):
        found = (each for each in render_all(dra=ON | dra) if each["kind"] == "DeviceClass")
        return {each["metadata"]["name"]: each["spec"] for each in found}

    given = {"text": "true", "map": {"selector": "true", "extendedResourceName": "a.b/c"}}
    made = classes(classes=given | {"gpu.intel.com": ""})
    assert made["map"] == made["text"] | {"extendedResourceName": "a.b/c"}
    assert made["text"]["selectors"][-1] == {"cel": {"expression": "true"}}
    assert made["gpu.intel.com"] == classes()["gpu.intel.com"]
    assert classes(classes=given, createClasses=False) == {}


@pytest.mark.parametrize(
    ("values", "drivers"),
    [
        ({}, ["intel"]),
        ({"nvidia": ON}, ["intel", "nvidia"]),
        ({"args": ["--resource=amd.com/gpu"]}, ["amd", "intel"]),
        ({"args": ["-resource_naming_strategy=mixed"]}, ["amd", "intel", "nvidia"]),
        ({"args": ["--dra-driver", "gpu.amd.com"]}, ["amd", "intel", "nvidia"]),
        ({"auto": True}, ["amd", "intel", "nvidia"]),
    ],
)
def test_each_vendor_that_may_be_served_has_a_class(values, drivers):
    found = (each for each in render_all(dra=ON, **values) if each["kind"] == "DeviceClass")
    selectors = {each["metadata"]["name"]: each["spec"]["selectors"][0]["cel"] for each in found}
    for name in ("mig.nvidia.com", "vfio.gpu.nvidia.com") if "nvidia" in drivers else ():
        assert "gpu.nvidia.com" in selectors.pop(name)["expression"]
    names = (f"gpu.{vendor}.com" for vendor in drivers)
    assert selectors == {name: {"expression": f'device.driver == "{name}"'} for name in names}


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("mig.nvidia.com", "true"),
        ("a", {"extendedResourceName": "nvidia.com/gpu"}),
        ("a", {"driver": "gpu.nvidia.com"}),
        ("a", "device.attributes['gpu.nvidia.com'].type == 'mig'"),
    ],
)
def test_a_class_of_the_operators_finds_its_driver(name, entry):
    objects = render_all(dra=ON | {"classes": {name: entry}})
    (made,) = (each for each in objects if each["metadata"]["name"] == name)
    assert "gpu.nvidia.com" in made["spec"]["selectors"][0]["cel"]["expression"]


@pytest.mark.parametrize(
    ("given", "made"),
    [({"maxUnavailable": "10%"}, (0, "10%")), ({"maxSurge": 0}, (0, 1)), ({"maxSurge": 3}, (3, 0))],
)
def test_an_update_strategy_is_one_that_the_server_takes(given, made):
    spec = render(updateStrategy={"rollingUpdate": given})["DaemonSet"]["spec"]
    rolling = spec["updateStrategy"]["rollingUpdate"]
    assert (rolling["maxSurge"], rolling["maxUnavailable"]) == made


def test_a_number_stays_as_it_was_typed():
    container = container_of(image={"tag": 20260101}, nodeLabels=ON | {"extra": {"a": 20260101}})
    assert container["image"].endswith(":20260101")
    assert "--node-labels=a=20260101" in container["args"]


def test_a_value_that_has_no_effect_is_reported():
    values = {"nodeLabels": {"extra": {"a": "b"}}, "configFiles": {"d.json": "[]"}}
    notes = helm("install", "--dry-run=client", "fastdp", CHART, values=values)
    assert "nodeLabels.extra has no effect" in notes
    assert "configFiles.d.json has no effect" in notes
    assert "WARNING" not in helm("install", "--dry-run=client", "fastdp", CHART)


def test_the_lock_file_names_no_host():
    assert "://" not in (REPO / "requirements.lock").read_text()


def test_a_variable_named_like_a_key_adds_no_token():
    entry = {"name": "a.b/c", "drm": {}, "extra": {"env": {"A": "}", "NODE_SELECTOR": "x"}}}
    assert "ClusterRole" not in render(config={"resources": [entry]})


MPS = {"sharing": {"mps": {"resources": []}}}


@pytest.mark.parametrize(
    ("values", "runs"),
    [
        ({"nvidia": ON | {"config": "version: v1 # mps: not yet"}}, False),
        ({"nvidia": ON, "configFiles": {"n": f"# Shared.\n{yaml.safe_dump(MPS)}"}}, True),
        ({"nvidia": ON | {"config": {"map": {"a": MPS}}}}, True),
        ({"config": {"map": {"a": yaml.safe_dump(MPS)}}}, True),
        ({"nvidia": ON | {"config": yaml.safe_dump(MPS)}, "mps": {"enabled": False}}, False),
        ({"auto": True, "dra": ON | {"shareMode": True}, "enforce": {"means": ["mps"]}}, True),
    ],
)
def test_the_mps_daemons_come_with_the_values_that_need_them(values, runs):
    names = [
        each["metadata"]["name"] for each in render_all(**values) if each["kind"] == "DaemonSet"
    ]
    assert names == ["fastdp", *["fastdp-mps"] * runs]


@pytest.mark.parametrize(("release", "guards"), [("1.35.2", True), ("1.36.2", False)])
def test_the_scheduler_is_guarded_until_its_fix(release, guards):
    nvidia = ON | {"config": "flags:\n  migStrategy: dynamic"}
    objects = render_all(f"--kube-version={release}", nvidia=nvidia, dra=ON)
    assert any(each["metadata"]["name"].endswith(".claims") for each in objects) == guards
