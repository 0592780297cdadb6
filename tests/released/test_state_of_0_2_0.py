"""The formats that release 0.2.0 added. It wrote the files in stored-0.2.0/.

The only edit is that $ROOT stands for the fake tree. Never write them anew with a later release.
"""

import json
import zlib
from pathlib import Path

import pytest

from fastdp import Node
from fastdp.testing import Allocation, Claim

from fakes import FIRST
from harness import FASTDP, I915, Queried, healthy, released, until
from pods import PodKubelet

STORED = Path(__file__).with_name("stored-0.2.0")
FOUR = [f"card{card}-{share}" for card in range(2) for share in range(4)]


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


@pytest.fixture(autouse=True)
def gpus(node):
    return [node.tree.plug(), node.tree.plug()]


@pytest.fixture
def job(kubelet, gpus):
    reply = Allocation(list(map(Node, gpus[0].nodes)), [], {}, {}, [])
    kubelet.inherit("job", I915, ["card0-0"], reply, FOUR)


def restore(node, name, to=None):
    text = (STORED / name).read_text().replace("$ROOT", str(node.tree.root))
    (path := node.touch(to or name)).write_text(text)
    return path


def restore_refusal(node, edit):
    """The file is named after the edit that was refused."""
    config = node.configure(edit)
    checksum = zlib.crc32(json.dumps([{str(config): edit}, {}]).encode())
    return config, restore(node, "refused.json", f"state/refused-v1/{checksum:08x}.json")


def test_opens_the_nodes_labels_and_cordons(node, api):
    restore(node, "state/node-v1/labels.json"), restore(node, "state/node-v1/cordons.json")
    api.down = True
    config = f"resources: {{name: {I915}, drm: , shares: 2, nodeSelector: {{pool: video}}}}"
    daemon = node.start(*api.flags, "--node-cordons", "--config", node.configure(config))
    assert node.kubelet.wait_for(I915).healthy == ["card0-0", "card0-1"]
    daemon.wait_for_log("cordoned by annotation: fan swap")


def test_a_pod_that_was_spared_still_holds_its_whole_gpu(node, kubelet, job):
    """Release 0.2.0 went from one share to four while the pod ran."""
    restore(node, "state/evict-v1/i915-bd618a55/ids.json")
    queried = Queried(node, "--shared-dev-num=4")
    kubelet.wait_for(I915, healthy("card0-0", *FOUR[4:]))
    assert queried.metric("container_share_ratio", pod="job") == [1]
    until(lambda: any("job" in p.read_text() for p in node.tree.root.glob("state/alloc*/*.json")))
    queried.daemon.stop()
    assert Queried(node, "--shared-dev-num=4").metric("device_withheld") == [1, 0]


def test_an_invalid_edit_stays_refused(node):
    config, _ = restore_refusal(node, "resources: [")
    node.start("--config", config)
    assert node.kubelet.wait_for(I915).healthy == FOUR


def test_a_valid_edit_that_was_refused_applies_and_spares_the_holder(node, kubelet, job):
    config, record = restore_refusal(node, "resources: {name: a.io/b, drm: {}}")
    node.start("--config", config).wait_for_log("withholding card0")
    kubelet.wait_for("a.io/b", healthy("card1-0"))
    until(lambda: not record.exists())


def test_opens_a_claim_with_its_pods_and_mounts(node, api):
    path = restore(node, "state/claims/gpu.intel.com/c-uid.json")
    stored = json.loads(path.read_text())
    queried = Queried(node, "--dra", "--share-mode", "--bypath=links", *api.flags)
    assert queried.metric("claim_share_ratio", claim="c") == [0.01]
    driver = node.kubelet.wait_for_driver("gpu.intel.com")
    assert not driver.prepare(Claim("team", "c", "c-uid"))["c-uid"].error
    record = json.loads(path.read_text())
    assert (record["pods"], record["mounts"]) == (stored["pods"], stored["mounts"])


def test_the_last_release_opens_our_claims(node, api):
    claim = api.allocate("c", FIRST)
    for node.command in (FASTDP, released()):
        daemon = node.start("--dra", *api.flags)
        daemon.wait_for_log("is listening")
        driver = node.kubelet.wait_for_driver("gpu.intel.com")
        assert not driver.prepare(claim)["c-uid"].error
        assert "still held" in driver.prepare(api.allocate("rival", FIRST))["rival-uid"].error
        assert (daemon.stop(), "damaged" in daemon.log) == (0, False)
        until(lambda: not node.kubelet.drivers("gpu.intel.com"))
