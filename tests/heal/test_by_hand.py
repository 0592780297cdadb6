"""`fastdp drain`, its annotation, `fastdp repair`, and the flags."""

import subprocess

import pytest

from harness import FASTDP, I915, healthy, refusal, released, until
from healing import LEASE, OWNED


def test_drain_then_repair_then_uncordon(ward):
    ward.plug(2)
    ward.api.objects[LEASE] = {"metadata": {"annotations": {"heal.fastdp/brake": "pulled"}}}
    ward.heal("evict,repair")
    uid, _ = ward.run("a", "card0-0"), ward.run("b", "card1-0")
    refused = ward.cli("repair", "card0")
    assert (refused.returncode, ward.driver.calls) == (1, [])
    assert "not repaired: card0 is held by team/a" in refused.stderr

    ward.api.protected.add("a")
    drain = ward.spawn([*FASTDP, "drain", "card0", *ward.flags()], stdout=subprocess.PIPE).popen
    with drain.stdout as lines:
        assert any("team/a is kept: its disruption budget" in line for line in lines)
        ward.api.protected.clear()
        assert "team/a is ending\n" in lines
        ward.end("a")
        assert list(lines)[-1] == "drained 0000:03:00.0\n"
    assert (drain.wait(20), ward.api.evicted) == (0, [uid])

    assert ward.cli("repair", "03:00.0").returncode == 0
    assert [verb for verb, _ in ward.driver.calls] == ["unbind", "bind"]
    assert "card0 (0000:03:00.0) is drained" in ward.cli("status").stdout
    ward.cli("uncordon", "card0")
    ward.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_on_a_full_node_a_drain_first_takes_its_pods_id_from_the_scheduler(ward):
    (gpu,) = ward.plug(1)
    ward.api.node["status"] = status = {"allocatable": {I915: "2"}}
    ward.api.intercept = lambda method, path: 0 if path.endswith("/status") else None
    ward.heal("evict", "--shared-dev-num=2")
    uid, _ = ward.run("a", "card0-0"), ward.run("protected", "card0-1")
    ward.api.protected.add("protected")
    ward.api.edit_node(annotations={"drain.fastdp/card0": ""})
    ward.waits(gpu, "the scheduler has yet to hear")
    # A restarted kubelet could otherwise kill the pod that stays.
    ward.kubelet.wait_for(I915, healthy("card0-1"))
    assert not ward.api.evicted
    status["allocatable"][I915] = "1"
    ward.waits(gpu, "team/a is ending")
    assert ward.api.evicted == [uid]
    assert ward.kubelet.lists(I915)[-1].healthy == ["card0-1"]


def test_a_drain_that_cannot_end_says_so(ward):
    ward.plug(1)
    ward.heal("evict", "--allocation-check-period=1h")
    uid = ward.run("bare", "card0-0", labels={})
    done = ward.cli("drain", "card0", "--reason", "a new fan")
    assert "team/bare is left alone: no controller" in done.stdout
    assert (done.returncode, ward.api.evicted) == (1, [])
    assert "cordoned for a drain: a new fan" in ward.cli("status").stdout
    assert "needs --heal repair" in ward.cli("repair", "card0").stderr
    ward.api.add_pod("bare", uid, **OWNED)
    again = ward.spawn([*FASTDP, "drain", "card0", *ward.flags()], stdout=subprocess.DEVNULL)
    until(lambda: ward.api.evicted)
    ward.end("bare")
    assert again.wait() == 0


def test_by_annotation_and_a_cordons_text_stays_text(ward):
    _, second = ward.plug(2)
    ward.heal("evict")
    _, uid = ward.run("a", "card0-0"), ward.run("b", "card1-0")
    ward.cli("cordon", "card0", "--reason", "x\ndrain.fastdp\n")
    ward.api.edit_node(annotations={"drain.fastdp/card1": "", "cordon.fastdp/card1": ""})
    ward.waits(second, "team/b is ending")
    assert ward.api.evicted == [uid]
    ward.end("b")
    ward.kubelet.wait_for(I915, healthy("card0-0"))
    ward.api.edit_node(annotations={})
    ward.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_without_healing_a_drain_is_refused_or_only_cordons(ward):
    ward.plug(3)
    daemon = ward.heal("evict")
    assert ward.cli("drain", "card0").returncode == 0
    ward.api.edit_node(annotations={"drain.fastdp/card1": ""})
    until(lambda: list(ward.tree.root.glob("state/node-v1/cordons.json")))
    daemon.stop()
    assert "no running daemon" in ward.cli("drain", "card2").stderr
    daemon = ward.start("--node-cordons", *ward.api.flags)
    daemon.wait_for_log("a drain only cordons its device")
    assert "needs --heal evict" in ward.cli("drain", "card2").stderr
    ward.kubelet.wait_for(I915, healthy("card2-0"))
    daemon.stop()
    ward.kubelet.restart()
    ward.command, ward.api.down = released(), True
    ward.start("--node-cordons", *ward.api.flags).wait_for_log("is listening")
    ward.kubelet.wait_for(I915, healthy("card2-0"))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--heal=reboot", "--heal 'reboot': expected one of evict, repair"),
        ("--heal-dry-run", "needs --heal"),
        ("--heal=evict --dra --dra-evict", "does not go with --dra-evict"),
        ("--heal-fleet-limit=201", "the most is 200"),
        ("--heal-lease=a/b/c", "expected NAMESPACE/NAME"),
    ],
)
def test_bad_flags(flags, text):
    assert text in refusal("check", *flags.split())
