"""What must not grow with the node. benchmarks/bench_scale.py has the timings."""

import base64
import itertools
import json
import os
import re
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from fastdp.allocations.claims import Allotment, Claim, to_json
from fastdp.allocations.claimstore import Store
from fastdp.api import deviceplugin_pb2 as pb
from fastdp.dra.layout import PER_CLAIM, PER_SLICE, arrange, slice_count
from fastdp.host.devscan import Tree
from fastdp.kinds.drm.bypath import LinkFolders

from harness import I915, healthy, until


def test_ten_resources_share_a_few_inotify_instances(node):
    files = [node.touch(f"/dummies/{number}.json") for number in range(10)]
    for file in files:
        file.write_text('[{"name": "old"}]')
    resources = ", ".join(f"{{name: a.io/r{file.stem}, dummy: {file}}}" for file in files)
    daemon = node.start("--config", node.configure(f"resources: [{resources}]"))
    for file in files:
        node.kubelet.wait_for(f"a.io/r{file.stem}", healthy("old"))
    node.kubelet.restart()
    for file in files:
        file.write_text('[{"name": "new"}]')
        node.kubelet.wait_for(f"a.io/r{file.stem}", healthy("new"))
    assert daemon.open_files().count("anon_inode:inotify") == 2


def folders(node):
    return {path / "links" for path in node.tree.root.glob("state/by-path-v1/*/*")}


def checkpoint(node, *folders):
    """As the kubelet stores the replies that it has had, init containers' included."""
    replies = (pb.ContainerAllocateResponse(mounts=[{"host_path": str(f)}]) for f in folders)
    pod = {"PodUID": "u", "ContainerName": "c", "ResourceName": "a.io/b", "DeviceIDs": {}}
    entries = [
        pod | {"AllocResp": base64.b64encode(r.SerializeToString()).decode()} for r in replies
    ]
    path = Path(node.kubelet.device_plugin_path, "kubelet_internal_checkpoint")
    path.with_name("new").write_text(
        json.dumps({"Data": {"PodDeviceEntries": entries or None, "RegisteredDevices": None}})
    )
    return path.with_name("new").rename(path)


def test_a_folder_of_links_goes_once_no_stored_reply_names_it(node):
    def allocate(*ids):
        return Path(node.kubelet.allocate(I915, ids).mounts[0].host_path)

    ids = [f"{node.tree.plug().name}-0" for _ in range(5)]
    path = Path(node.kubelet.device_plugin_path, "kubelet_internal_checkpoint")
    path.write_text('{"Data": {"Renamed": []}}')
    daemon = node.start("--bypath=links", "--allocation-check-period=100ms")
    node.kubelet.wait_for(I915)
    made = [allocate(*pair) for pair in itertools.combinations(ids, 2)]
    daemon.wait_for_log("not in the format that fastdp knows")
    assert folders(node) == set(made)

    checkpoint(node, *made[:2])
    until(lambda: folders(node) == set(made[:2]))
    assert [len(os.listdir(each)) for each in made[:2]] == [4, 4]
    checkpoint(node)
    until(lambda: not folders(node))


def test_a_folder_that_is_handed_out_again_gets_its_grace_again(tree):
    tree.plug()
    cards = Tree(str(tree.root / "sys"), str(tree.root / "dev")).scan()
    links = LinkFolders(str(tree.root))
    folder = links.folder(I915, cards)
    links.make(I915, cards)
    links.drop_unused(I915, set, grace=0)

    def hand_out_meanwhile():
        links.make(I915, cards)
        return set()

    links.drop_unused(I915, hand_out_meanwhile, grace=0)
    assert os.path.isdir(folder)
    links.drop_unused(I915, set, grace=0)
    assert not os.path.exists(folder)


FIRST, SECOND, THIRD = (f"0000-0{bus}-00-0-0x56a0" for bus in (3, 4, 5))


def start_dra(node, api, *flags):
    for _ in range(3):
        node.tree.plug()
    node.start("--dra", "--share-mode", "--bypath=links", *api.flags, *flags)
    return node.kubelet.wait_for_driver("gpu.intel.com")


def prepare(api, driver, name, device=FIRST, pod=None):
    claim = api.share(name, device, pod=pod or name)
    assert not driver.prepare(claim)[claim.uid].error
    return claim


def test_a_folder_stays_while_a_claim_that_ever_named_it_is_prepared(node, api):
    def mounted(name):
        (spec,) = node.tree.root.glob(f"cdi/*_{name}-uid.json")
        (mount,) = json.loads(spec.read_text())["devices"][0]["containerEdits"]["mounts"]
        return Path(mount["hostPath"])

    driver = start_dra(node, api, "--allocation-check-period=100ms")
    shared, brief = prepare(api, driver, "shared", pod="p"), prepare(api, driver, "b", SECOND, "p")
    joint = mounted("shared")
    driver.unprepare(brief)
    node.processes[0].stop()
    node.start(
        "--dra", "--bypath=links", "--allocation-check-period=100ms", *api.flags
    ).wait_for_log("is listening")
    driver = node.kubelet.wait_for_driver("gpu.intel.com")
    assert mounted("shared") != joint
    driver.unprepare(prepare(api, driver, "later", THIRD))
    until(lambda: folders(node) == {joint, mounted("shared")})
    driver.unprepare(shared)
    until(lambda: not folders(node))


def test_no_folder_goes_while_a_claim_that_does_not_name_its_mounts_is_prepared(node, api):
    driver = start_dra(node, api)
    claim = prepare(api, driver, "old")
    (folder,) = folders(node)
    node.processes[0].stop()
    for device in node.tree.root.glob("dev/dri/[cr]*"):  # Its mount cannot be worked out again.
        device.unlink()
    (path,) = node.tree.root.glob("state/claims/*/old-uid.json")
    record = json.loads(path.read_text())
    del record["mounts"]  # The field is optional.
    path.write_text(json.dumps(record))
    daemon = node.start("--dra", "--bypath=links", "--allocation-check-period=100ms", *api.flags)
    daemon.wait_for_log("does not say which it uses")
    assert folders(node) == {folder}
    node.kubelet.wait_for_driver("gpu.intel.com").unprepare(claim)
    until(lambda: not folders(node))


LOGS_OPENS = """
import os, sys
from fastdp.cli import main
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("-uid.json"):
        os.write(2, f"opened {os.path.basename(arguments[0])}\\n".encode())
sys.addaudithook(hook)
main()
"""


def test_prepare_reads_no_claim_but_those_of_its_own_pod(node, api):
    node.command = [sys.executable, "-c", LOGS_OPENS]
    driver, daemon = start_dra(node, api, "--v=2"), node.processes[0]
    for number in range(30):
        prepare(api, driver, f"other{number}")
    prepare(api, driver, "joined", SECOND)
    daemon.wait_for_log("prepared team/joined")
    before, calls = len(daemon.log), len(api.calls)
    api.share("joined", SECOND, pod="p")
    prepare(api, driver, "new", pod="p")
    daemon.wait_for_log("prepared team/new")
    assert "opened joined-uid.json" in daemon.log[before:]
    assert "other" not in daemon.log[before:]
    asked = [path.rpartition("/")[2] for _, path, _ in api.calls[calls:] if "/team/" in path]
    assert asked == ["new", "p", "joined"]


def test_a_record_that_another_instance_has_just_written_counts(tmp_path):
    ours, device = (
        Store(str(tmp_path), "a.io"),
        Allotment("r", "n1", "gpu", False, None, None, None),
    )
    for number in range(200):  # Most of these writes fall into one tick of the file system's clock.
        with ours.locked():
            assert ours.claims() == ([], None)
        record = ours.folder / f"{number}.json"
        record.write_text(to_json(Claim(str(number), "team", "theirs", (device,))))
        with ours.locked():
            assert [claim.uid for claim in ours.claims()[0]] == [str(number)]
            ours.delete(str(number))


def test_a_spec_that_was_edited_is_put_right_by_the_next_allocate(node):
    node.tree.plug()
    node.start("--cdi")
    node.kubelet.wait_for(I915)
    node.kubelet.allocate(I915, ["card0-0"])
    (spec,) = node.tree.root.glob("cdi/*.json")
    text = spec.read_text()
    spec.write_text("{}")
    node.kubelet.allocate(I915, ["card0-0"])
    assert spec.read_text() == text


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 300), st.sampled_from([32, 64]))))
def test_every_device_gets_into_exactly_one_slice_that_is_long_enough(history):
    slices = []
    for first, last, room in history:
        names = list(map(str, range(first, last)))
        count = slice_count(len(names), len(slices), room)
        slices = arrange(names, [*slices, *[()] * count][:count], room)
        assert sorted(name for each in slices for name in each) == sorted(names)
        lengths = [len(each) + PER_SLICE - room for each in slices if each]
        assert all(min(len(names), PER_CLAIM) <= each <= PER_SLICE for each in lengths)


def test_the_stated_number_of_ids_fits_in_the_charts_memory_limit(node):
    """Path devices have the longest IDs, and the kubelet sends all of them for every container."""
    node.touch("/dev/fuse")
    daemon = node.start("--device", "{name: x, groups: {count: 20000, paths: {path: /dev/fuse}}}")
    for _ in range(3):
        ids = node.kubelet.wait_for("squat.ai/x").healthy
        for _ in range(10):
            node.kubelet.allocate("squat.ai/x", node.kubelet.prefer("squat.ai/x", 1, available=ids))
        node.kubelet.restart()
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{daemon.pid}/status").read_text())
    assert len(ids) == 20000
    assert int(peak[1]) < 90 << 10
