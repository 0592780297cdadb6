"""No GPU goes unserved, and no setting unused, in silence."""

import json

import pytest

from harness import Queried, refusal, run, until

H100 = "0000:3b:00.0"
AMD = {"driver": "amdgpu", "vendor": 0x1002}


@pytest.mark.parametrize(
    ("flags", "driver", "cause", "reason"),
    [
        ([], "nvidia", "unselected", "pass --resource nvidia.com/gpu, or --auto"),
        (["--auto"], "nvidia", "unusable", "cannot load libnvidia-ml.so.1"),
        (["--auto"], "nouveau", "no_driver", "is bound to nouveau: bind it to nvidia"),
        ([], "vfio-pci", "unselected", "a `vfio` resource would serve it"),
    ],
)
def test_an_nvidia_gpu_that_is_not_served(node, flags, driver, cause, reason):
    node.tree.bind_pci(H100, driver)
    node.touch(f"/sys/bus/pci/drivers/{driver}/{H100}")
    node.tree.bind_pci("0000:01:00.0", "ast", vendor=0x1A03, pci_class=0x030000)  # The BMC's video.
    queried = Queried(node, *flags)
    assert queried.metric("gpu_unserved") == queried.metric("gpu_unserved", cause=cause) == [1]
    queried.daemon.wait_for_log(f"the GPU at {H100} is not served")
    assert reason in queried.daemon.log
    assert reason in run("status", *node.flags()).stdout
    assert reason in run("list", "--state-dir", node.tree.root / "state").stdout


def test_cards_that_are_not_served(node):
    pf = node.tree.plug(vfs=1)
    node.tree.plug(pf=pf)
    amd, denied = node.tree.plug(**AMD), node.tree.plug(device=0x9A49)
    node.tree.bind_pci("0000:20:00.0", "xe", vendor=0x8086, pci_class=0x030000)
    found = {
        each["address"]: each["reason"]
        for each in json.loads(Queried(node, "--deny-ids=9a49").get("/devices"))["unserved"]
    }
    assert found == {
        amd.address: "no resource selects it: pass --resource amd.com/gpu, or --auto "
        "(in the chart, auto: true)",
        denied.address: "in --deny-ids",
        "0000:20:00.0": "its driver, xe, has not made it ready for use",
    }


def test_a_gpu_that_another_daemon_serves_is_served(node):
    node.tree.plug(), node.tree.plug(**AMD)
    node.start("--resource", "amd.com/gpu").wait_for_log("is listening")
    assert Queried(node).metric("gpu_unserved") == []


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("{name: a.b/c, drm: {exclude: [30:00.0]}}", "0000:30:00.0 in the `exclude` of a.b/c"),
        ("{name: a.b/c, drm: {exclude: 56a1}}", "0x56a1 in the `exclude` of a.b/c"),
        ("{name: a.b/c, drm: {exclude: gpu0}}", "gpu0 in the `exclude` of a.b/c"),
        ("{name: a.b/c, vfio: {exclude: 2331}}", "0x2331 in the `exclude` of a.b/c"),
        ("{name: a.b/c, drm: }\ndomain: x.y", "config.yaml:2: 'domain' has no effect"),
        ("{name: a.b/c, groups: {paths: {path: /x, readOnly: true}}}", "'readOnly' has no effect"),
        ("{name: a.b/c, groups: {count: 0, paths: {path: /x}}}", "count 0 means 1"),
    ],
)
def test_a_key_or_value_that_has_no_effect(node, text, warning):
    node.tree.plug()
    config = node.configure(f"resources: {text}")
    assert warning in run("list", *node.flags(), "--config", config).stderr
    queried = Queried(node, "--config", config)
    queried.daemon.wait_for_log(warning)
    until(lambda: warning in run("status", *node.flags()).stdout)
    node.configure("resources: {name: a.b/c, drm: }")
    until(lambda: not queried.metric("notices"))


@pytest.mark.parametrize(
    "flags",
    [
        "--temp-limit=90",
        "--enforce-grace=5",
        "--sample-period=2",
        "--query-addr=*",
        "--monitoring-mode=split",
        "--domain=a.b",
        "--kubeconfig=/k",
        "--allocation-policy=packed --dra",
        "--resource-naming-strategy=mixed --resource=gpu.intel.com/xe",
        "--shared-dev-num=2 --device={name:\tx,groups:\t{paths:\t{path:\t/x}}} --domain=a.b",
        "--vmodule=x",
        "--health-management=true --disable-checks=temperature",
        "--hostname-override=x",
        "--pass-device-specs=true --resource=nvidia.com/gpu --device-list-strategy=cdi-cri",
    ],
)
def test_a_flag_that_has_no_effect(flags):
    (line,) = run("check", *flags.split(" ")).stderr.splitlines()
    assert line.startswith(f"fastdp: warning: {flags.partition('=')[0]} has no effect")


@pytest.mark.parametrize(
    ("resource", "in_vain"), [("drm: , shares: 4", True), ("vfio: ", True), ("drm: ", False)]
)
def test_a_number_of_shares_that_no_resource_takes(node, resource, in_vain):
    config = node.configure(f"resources: {{name: a.b/c, {resource}}}")
    listed = run("list", *node.flags(), "--config", config, "--shared-dev-num=2")
    assert ("--shared-dev-num has no effect" in listed.stderr) == in_vain


def test_a_list_that_is_given_twice_adds_up(node):
    for device in (0x56A0, 0x56A1, 0x56A2):
        node.tree.plug(device=device)
    node.start("--deny-ids=0x56a0", "--deny-ids=0x56a1")
    assert node.kubelet.wait_for("gpu.intel.com/i915").healthy == ["card2-0"]


def test_a_gpu_that_was_served_until_the_restart(node):
    node.tree.plug()
    Queried(node).daemon.stop()
    node.start("--deny-ids=0x56a0").wait_for_log("is not served")


def test_flags_that_count_get_no_warning():
    flags = "--health-management --temp-limit=90 --query-port=1 --query-addr=* --shared-dev-num=2"
    assert run("check", *flags.split()).stderr == ""


def test_nvidias_keys_that_fastdp_does_not_use(node):
    (file := node.touch("/n.yaml")).write_text(
        "flags:\n  useNodeFeatureAPI: true\n  migStrategy: single"
    )
    flags = "--resource=nvidia.com/gpu", "--config-file", file, "--mig-strategy=mixed"
    said = run("check", *flags).stderr
    assert "n.yaml:2: 'useNodeFeatureAPI' has no effect" in said
    assert "MIG_STRATEGY overrides" in said


def test_an_id_or_a_cordon_that_matches_nothing(node):
    node.tree.plug()
    daemon = node.start("--deny-ids=0x56a1")
    daemon.wait_for_log("0x56a1 in --deny-ids matches no device")
    node.touch("/state/cordon-v1/0000:30:00.0")
    daemon.wait_for_log("the cordon file for 0000:30:00.0 matches no device")


@pytest.mark.parametrize("name", ["pci_0000_04_00_0", "pci-0000:04:00.0", "pci@0000:04:00.0"])
def test_an_address_as_other_tools_spell_it_is_refused(node, name):
    config = node.configure(f"resources: {{name: a.b/c, drm: {{exclude: [{name}]}}}}")
    assert "expected a bus address like 0000:03:00.0" in refusal("check", "--config", config)


@pytest.mark.parametrize(
    "text",
    [
        "resources:\t\n- name:\ta.b/c\t# One.\n\t\n\t# Two.\n  drm:\t{}\t\n",
        "resources:\n-\tname: a.b/c\t\n  drm: {driver:\ti915,\n\tvendor: intel}",
        "resources: {name: a.b/c, groups: {paths: [{path: /dev/tty?}]}}",
        '\t{\n\t"resources":\t[{"name": "a.b/c", "drm": {}}]\n}',
    ],
)
def test_valid_yaml_is_read(node, text):
    (config := node.touch("/c.yaml")).write_text(text)
    assert run("check", "--config", config).stdout == "valid: a.b/c\n"


def test_a_tab_in_a_value_stays_and_one_that_indents_is_refused(node):
    node.tree.plug()
    config = node.touch("/c.yaml")
    config.write_text('resources: {name: a.b/c, drm: , extra: {env: {A: "x\ty", B: x\ty?}}}')
    node.start("--config", config)
    node.kubelet.wait_for("a.b/c")
    env = node.kubelet.allocate("a.b/c", ["card0-0"]).env
    assert (env["A"], env["B"]) == ("x\ty", "x\ty?")
    for text, error in ("resources:\n\t- name: a.b/c", ":2: "), ("resources: !include x", "tag"):
        config.write_text(text)
        assert error in refusal("check", "--config", config)


def test_too_many_resources_get_one_line(node):
    devices = [{"name": f"x{n}", "groups": {"paths": {"path": "/x"}}} for n in range(1500)]
    config = node.configure(json.dumps({"devices": devices}))
    assert "1500 resources: the limit for one node is 256" in refusal(
        *node.flags(), "--config", config
    )
