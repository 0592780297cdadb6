import re

import pytest

import fastdp

from harness import I915, healthy, refusal, run


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--resource i915", "--resource 'i915'"),
        ("--resource Example.com/gpu --driver x", "--resource 'Example.com/gpu'"),
        ("--resource example.com/gpu- --driver x", "--resource 'example.com/gpu-'"),
        ("--resource kubernetes.io/gpu --driver x", "--resource 'kubernetes.io/gpu'"),
        ("--resource example.com/gpu", "--resource 'example.com/gpu'"),
        (f"--resource {I915} --resource {I915}", "given twice"),
        ("--resource a.b/c --resource a.b/d --driver x", "--driver 'x'"),
        ("--driver x", "--driver 'x'"),
        ("--shared-dev-num 0", "--shared-dev-num '0'"),
        ("--shared-dev-num=many", "--shared-dev-num 'many'"),
        ("--shared-dev-num 99999999999999999999999", "largest count that fits"),
        ("--shared-dev-num", "--shared-dev-num"),
        ("--allocation-policy best", "--allocation-policy 'best'"),
        ("--registration both", "--registration 'both'"),
        ("--prefix /no/such", "--prefix /no/such"),
        ("--dev-root /no/such", "--dev-root /no/such"),
        (f"--device-plugin-path /{'x' * 80}", "--device-plugin-path /xxx"),
        (f"--registration watcher --kubelet-dir /{'x' * 80}", "--kubelet-dir /xxx"),
        ("--dummy-devices /no/such", "--resource"),
        ("--resource a.b/c --dummy-devices /no/such", "/no/such: No such file"),
        ("--resource a.b/c --dummy-devices /dev/zero", "/dev/zero: not a regular file"),
        ("--resorce x", "did you mean --resource?"),
        ("-wsl", "--wsl is unsupported"),
        ("-xpumd-endpoint=/run/x.sock", "--xpumd-endpoint is unsupported"),
        ("-allow-ids 0x56a0 -deny-ids 0x56a1", "--allow-ids and --deny-ids"),
        ("-allow-ids 0x56a0,arc", "--allow-ids 'arc'"),
        ("-bypath some", "--bypath 'some'"),
        ("-monitoring-mode both", "--monitoring-mode 'both'"),
        ("--bypath links --state-dir /proc/none", "--state-dir /proc/none"),
        ("--cdi-render-group", "needs --cdi"),
        ("--domain Squat.ai", "--domain 'Squat.ai"),
        ("--device {name:", "--device:1: not YAML or JSON"),
        ("--config /no/such", "/no/such: No such file"),
        ("--flagfile=/bin/sh", "unknown flag --flagfile"),
        ("--device-plugin-path=", "--device-plugin-path ''"),
        ("--kubelet-dir /dev/null", "--kubelet-dir /dev/null"),
        ("--health-period 0", "--health-period '0'"),
        ("--health-hold-down soon", "--health-hold-down 'soon'"),
        ("--disable-checks bus,heat", "--disable-checks 'heat'"),
        ("-temp-limit hot", "--temp-limit 'hot'"),
        ("cordon", "needs a DEVICE"),
        ("cordon card0", "no GPU 'card0'"),
        ("uncordon ../../x", "no GPU '../../x'"),
        ("--probe-port 70000", "--probe-port '70000'"),
        ("--usage", "--usage needs --query-port"),
        ("--node-labels a=b --hostname-override=a/b", "must name this node, not 'a/b'"),
        ("--node-labels= --hostname-override=n --kubeconfig /no/such", "--kubeconfig /no/such"),
        ("--node-labels= --hostname-override=n --kubeconfig /etc/passwd", "--kubeconfig /etc/"),
        ("--share-mode", "--share-mode needs --dra"),
        ("--dra --hostname-override n --dra-driver A_b", "--dra-driver 'A_b'"),
        ("--dra --hostname-override n --shared-dev-num 2", "use --share-mode"),
        ("--dra --hostname-override n -enable-monitoring", "adminAccess"),
        ("list --dra --hostname-override n --shared-dev-num 2", "use --share-mode"),
        ("dmeo", "'dmeo'"),
        ("cordn card0", "'cordn'"),
        ("cordon card0 card1", "'card1'"),
    ],
)
def test_bad_flags_get_one_line(node, arguments, named):
    assert named in refusal(*node.flags(), *arguments.split())
    assert node.sockets() == []


def test_no_warning_comes_before_a_refusal(node):
    node.touch("/state")
    assert "largest count" in refusal(*node.flags(), "--shared-dev-num", 10**6)


def test_go_style_flags_and_glog_lines(node):
    node.tree.plug()
    daemon = node.start("-shared-dev-num=2", "-allocation-policy", "Packed", "-v=2")
    node.kubelet.wait_for(I915, healthy("card0-0", "card0-1"))
    node.kubelet.allocate(I915, ["card0-1"])
    daemon.wait_for_log("allocated ['card0-1']")
    for line in daemon.log.splitlines():
        assert re.match(r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] ", line)


def test_a_flag_and_its_value_in_one_argument():
    assert refusal("--shared-dev-num 4").endswith("did you mean --shared-dev-num=4?")


def test_version():
    assert run("--version").stdout == f"fastdp {fastdp.__version__}\n"


def test_help_is_short():
    text = run("-h").stdout
    assert len(text.splitlines()) < 90
    assert "  --resource NAME " in text


def test_demo():
    result = run("demo")
    assert (result.returncode, result.stderr) == (0, "")
    steps = dict(re.findall(r"^ +(\S.*?) +\d+\.\d\d ms +(.*)", result.stdout, re.MULTILINE))
    assert steps["run a pod"] == "train-1 has /dev/dri/card1, /dev/dri/renderD129"
    assert steps["its pod moves"] == "fastdp has evicted train-1"
    assert steps["fastdp repair card1"] == "unbind, bind, Healthy"
    assert steps["pull card1"] == "card0-0 Healthy, card1-0 Unhealthy"
    assert steps["restart the kubelet"] == "card0-0 Healthy, card1-0 Healthy"
    assert steps["stop the daemon"] == "exit status 0"
