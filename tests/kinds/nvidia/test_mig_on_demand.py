"""`--mig-strategy=dynamic`, on the stand-in library."""

import json

import pytest

from fastdp.host import Host
from fastdp.kinds.nvidia.mig import cuts
from fastdp.kinds.nvidia.records import Access, Card
from fastdp.kinds.nvidia.units import to_units
from fastdp.nvml.records import Engines, Gpu, Layout, Profile

from harness import healthy, refusal, run, until
from mig_node import DRIVER, DYNAMIC, Scheduler, name
from nvidia_node import CAPS_MAJOR, GPU, PLACES, SERVE


@pytest.fixture
def gpu(mig):
    return mig.nvidia.plug()


def every_slice(gpu):
    return {name(gpu, profile, n) for profile, (_, starts) in PLACES.items() for n in starts}


def status(node):
    return json.loads(run("status", "--json", *node.flags()).stdout)


def test_slices_and_the_whole_gpu_take_turns(mig, gpu, api, node, pod_resources):
    nvidia, other = mig.nvidia, mig.nvidia.plug()
    mig.start(DYNAMIC, "--node-labels=")
    assert api.devices().keys() == {name(gpu), name(other), *every_slice(gpu), *every_slice(other)}
    labels = until(lambda: api.node["metadata"].get("labels"))
    written = api.writes()

    small, large = (
        mig.prepare("a", name(gpu, "1g.10gb", 6)),
        mig.prepare("b", name(gpu, "4g.40gb", 0)),
    )
    assert (nvidia.mode(gpu), nvidia.instances(gpu)) == (1, {("1g.10gb", 6): 13, ("4g.40gb", 0): 1})
    got = mig.container(large)
    caps = {f"nvidia-caps/nvidia-cap{n}": (CAPS_MAJOR, n) for n in nvidia.caps(gpu, 1)}
    assert got.nodes == caps | {
        n: f"{nvidia.dev}/{n}" for n in ("nvidia1", "nvidiactl", "nvidia-uvm")
    }
    assert (got.env["NVIDIA_VISIBLE_DEVICES"], "/usr/lib64/libcuda.so.1" in got.mounts) == (
        "void",
        True,
    )

    pod_resources.hold_claim("pod", "b", name(gpu, "4g.40gb", 0), driver=DRIVER)
    until(lambda: len(status(node)["devices"]) == 4)
    pods = {each["name"]: each["pods"] for each in status(node)["devices"]}
    assert pods.keys() == {"nvidia0", "nvidia1", "nvidia1-1g.10gb-6", "nvidia1-4g.40gb-0"}
    assert [d["shares_in_use"] for d in status(node)["devices"] if d["address"]] == [5 / 8, 0]
    assert [pod["enforced_by"] for pod in pods["nvidia1-4g.40gb-0"]] == [["mig"]]
    pod_resources.pods.clear()

    for overlapping in name(gpu), name(gpu, "3g.40gb", 4), name(gpu, "1g.10gb", 6):
        assert "is still held by the claim team/" in mig.refusal("c", overlapping)
    mig.unprepare(small, large)
    assert (nvidia.mode(gpu), nvidia.instances(gpu)) == (0, {})
    assert "nvidia1" in mig.container(mig.allocate("c", name(gpu))).nodes
    assert "is still held by the claim team/c" in mig.refusal("d", name(gpu, "1g.10gb", 0))
    until(lambda: len(status(node)["devices"]) == 2)
    # The scheduler does the counting, so nothing has been published again.
    assert (api.writes(), api.node["metadata"]["labels"]) == (written, labels)
    assert not list(node.tree.root.glob("state/mig-v1/*"))


@pytest.mark.parametrize(
    ("asked", "starts"),
    [
        (["1g.10gb"] * 3 + ["4g.40gb"], [6, 4, 5, 0]),
        (["3g.40gb", "4g.40gb", "1g.10gb"], [4, 0, None]),
        (["2g.20gb", "1g.20gb", "4g.40gb"], [4, 6, 0]),
        (["1g.10gb+me", "1g.10gb+me", "1g.10gb", ""], [6, None, 4, None]),
    ],
)
def test_first_fit_leaves_room_for_large_slices(mig, gpu, api, asked, starts):
    mig.start(DYNAMIC)
    taken = list(map(Scheduler(api.slices()).take, asked))
    assert taken == [
        None if n is None else name(gpu, p, n) for p, n in zip(asked, starts, strict=True)
    ]
    for index, device in enumerate(filter(None, taken)):
        mig.prepare(f"c{index}", device)


@pytest.mark.parametrize("minor", [34, 35])
def test_the_layout_suits_the_release(mig, gpu, api, minor):
    api.minor, api.node["status"] = minor, {"nodeInfo": {"kubeletVersion": f"v1.{minor}.0"}}
    mig.start(DYNAMIC, "--share-mode")
    specs = [each["spec"] for each in api.slices()]
    assert {(s["pool"]["name"], s["pool"]["resourceSliceCount"]) for s in specs} == {
        (f"n1/{name(gpu)}", len(specs))
    }
    shapes = [("sharedCounters" in spec, len(spec.get("devices", ()))) for spec in specs]
    assert shapes == ([(True, 32 + 26)] if minor == 34 else [(True, 0), (False, 26)])
    real = list(api.devices().values())
    assert not any("allowMultipleAllocations" in each for each in real)
    sizes = [each["capacity"]["memory"]["value"] for each in real]
    assert list(dict.fromkeys(sizes)) == ["9856Mi", "19968Mi", "40192Mi", "80384Mi", "81559Mi"]
    assert specs[-1]["devices"][0]["capacity"].keys() == real[0]["capacity"].keys()
    assert real[0]["attributes"]["resource"] == {"string": "nvidia.com/mig-1g.10gb"}


def test_padding_whose_taints_are_dropped_is_written_once(mig, gpu, api):
    api.dropped = ["taints"]
    mig.start(DYNAMIC)
    mig.nvidia.plug()
    until(lambda: len(api.slices()) == 2)
    assert [method for method, *_ in api.writes()] == ["POST", "POST"]


def test_the_nodes_other_devices_are_padded_too(mig, gpu, api):
    """A request can go on from a GPU's own pool to the node's."""
    mig.nvidia.change(mig.nvidia.plug(), mig=-1)
    mig.start(DYNAMIC)
    assert sorted(len(each["spec"]["devices"]) for each in api.slices()) == [33, 58]


def test_a_cordon_outlasts_its_slice_and_says_so(mig, gpu, node, api):
    daemon = mig.start(DYNAMIC)
    claim = mig.prepare("a", device := name(gpu, "3g.40gb", 4))
    daemon.wait_for_log("offering nvidia1-3g.40gb-4")
    assert run("cordon", "nvidia1-3g.40gb-4", *node.flags()).returncode == 0
    mig.unprepare(claim)
    daemon.wait_for_log("nvidia1-3g.40gb-4 is cordoned, and so is not made")
    assert run("uncordon", "nvidia1-3g.40gb-4", *node.flags()).returncode == 0
    until(lambda: not status(node)["notices"] and "taints" not in api.devices()[device])


def test_an_upgrade_of_the_server_brings_the_new_layout(mig, gpu, api):
    mig.start(DYNAMIC)
    api.minor = 35
    api.touch()
    until(lambda: [len(each["spec"].get("devices", ())) for each in api.slices()] == [0, 58])
    assert {each["spec"]["pool"]["generation"] for each in api.slices()} == {2}


def test_without_the_gate_only_whole_gpus_are_ever_stored(mig, gpu, api):
    api.dropped = ["consumesCounters", "allowMultipleAllocations"]
    mig.nvidia.change(gpu, mig=1)
    mig.start(DYNAMIC).wait_for_log("no DRAPartitionableDevices")
    assert [[d["name"] for d in body["spec"]["devices"]] for *_, body in api.writes()] == [
        [name(gpu)]
    ]
    mig.prepare("whole", name(gpu))
    assert mig.nvidia.mode(gpu) == 0


def test_a_gpu_that_cannot_be_cut_is_served_whole_and_says_why(mig, api, node):
    plain, ampere, ready = (mig.nvidia.plug() for _ in range(3))
    mig.nvidia.change(plain, mig=-1)
    mig.nvidia.change(ampere, lines=[("chip", "8 0")])
    mig.nvidia.change(ready, lines=[("chip", "8 0")], mig=1)
    daemon = mig.start(DYNAMIC)
    assert api.devices().keys() == {name(plain), name(ampere), *every_slice(ready)}
    daemon.wait_for_log("nvidia1 has no slices on demand: it has no MIG")
    daemon.wait_for_log(f"turning MIG on takes a reset: run `nvidia-smi -i {ampere.uuid} -mig 1`")
    mig.unprepare(mig.prepare("c", name(ready, "7g.80gb", 0)))
    assert (mig.nvidia.mode(ready), mig.nvidia.instances(ready)) == (1, {})
    assert (status(node)["unserved"], status(node)["notices"]) == ([], [])
    assert "takes a reset" in mig.refusal("whole", name(ready))
    mig.nvidia.xid(ready, 48)  # It has no slice now, and its fault still shows.
    until(lambda: [d["name"] for d in status(node)["devices"] if d["faults"]] == [ready.node.name])


def test_without_a_cdi_spec_it_serves_whole_gpus(mig, gpu, api):
    daemon = mig.start(DYNAMIC, "--device-list-strategy=envvar")
    daemon.wait_for_log("no slices on demand: it needs fastdp's own CDI spec")
    assert api.devices().keys() == {name(gpu)}


def test_it_needs_dra(node, nvidia):
    assert refusal(*node.flags(), *SERVE, DYNAMIC) == "fastdp: --mig-strategy dynamic needs --dra"


def test_the_slices_of_others_are_served_as_they_are_and_counted(mig, gpu, api):
    nvidia = mig.nvidia
    theirs = nvidia.carve(gpu, "1g.10gb+me", 0).lower()
    nvidia.carve(gpu, "2g.20gb", 2, complete=False)
    mig.start(DYNAMIC)
    starts = {"1g.10gb": (1, 4, 5, 6), "1g.20gb": (4, 6), "2g.20gb": (4,), "3g.40gb": (4,)}
    assert api.devices().keys() == {theirs, *(name(gpu, p, n) for p in starts for n in starts[p])}
    claims = mig.prepare("ours", name(gpu, "3g.40gb", 4)), mig.prepare("theirs", theirs)
    mig.unprepare(*claims)
    assert nvidia.instances(gpu).keys() == {("1g.10gb+me", 0), ("2g.20gb", 2)}

    nvidia.uncarve(gpu, "1g.10gb+me", 0), nvidia.uncarve(gpu, "2g.20gb", 2)
    mig.offers(lambda names: names == {name(gpu), *every_slice(gpu)})


def test_a_slice_like_the_one_asked_for_is_not_taken_over(mig, gpu):
    (mig.nvidia.dev / "nvidia-caps").mkdir()  # Otherwise its coming would call for a look.
    mig.start(DYNAMIC, "--health-period=1h")
    mig.nvidia.carve(gpu, "3g.40gb", 4)
    assert "another MIG slice is in its place" in mig.refusal("c", name(gpu, "3g.40gb", 4))
    assert "it has MIG slices" in mig.refusal("d", name(gpu))
    assert mig.nvidia.instances(gpu).keys() == {("3g.40gb", 4)}


@pytest.mark.parametrize("flags", [[DYNAMIC], []], ids=["dynamic", "turned off"])
def test_a_reboot_brings_the_slices_back_before_their_containers(mig, gpu, node, flags):
    mig.start(DYNAMIC)
    first, second = (
        mig.prepare("a", name(gpu, "2g.20gb", 0)),
        mig.prepare("b", name(gpu, "3g.40gb", 4)),
    )
    mig.reboot(2)
    theirs = mig.nvidia.carve(gpu, "2g.20gb", 0)  # It is just like ours was.
    mig.start(*flags)
    until(lambda: ("3g.40gb", 4) in mig.nvidia.instances(gpu))
    spec = node.tree.root / "cdi/fastdp-nvidia.json"
    until(lambda: "-mig" in spec.read_text() and list(node.tree.root.glob("cdi/*b-uid.json")))
    assert f"nvidia-caps/nvidia-cap{mig.nvidia.caps(gpu, 2)[0]}" in mig.container(second).nodes
    assert "another MIG slice is in its place" in mig.plugin.prepare(first)[first.uid].error
    assert not list(node.tree.root.glob("cdi/*a-uid.json"))
    mig.unprepare(first, second)
    assert [rest[0] for rest in mig.nvidia.made(gpu, "slice")] == [theirs]


def test_a_slice_that_a_reset_has_taken_is_made_again(mig, gpu):
    mig.start(DYNAMIC)
    mig.prepare("a", name(gpu, "2g.20gb", 4))
    mig.daemon.wait_for_log("offering nvidia1-2g.20gb-4")
    mig.nvidia.forget()
    until(lambda: mig.nvidia.made(gpu, "slice"))
    assert mig.nvidia.instances(gpu).keys() == {("2g.20gb", 4)}


def test_a_slice_that_is_still_in_use_goes_to_nobody_else(mig, gpu, node):
    mig.start(DYNAMIC)
    claim = mig.prepare("a", device := name(gpu, "3g.40gb", 4))
    mig.nvidia.run(gpu, 1234, 100, 0, gi=2)
    mig.unprepare(claim)
    assert mig.refusal("b", device)
    mig.offers(lambda names: names and all(each[-1] in "0123" for each in names))
    mig.daemon.wait_for_log("its unused slice 3g.40gb-4 cannot be destroyed")
    mig.nvidia.change(gpu, lines=[])
    mig.offers(lambda names: names == {name(gpu), *every_slice(gpu)})
    assert (mig.nvidia.mode(gpu), mig.nvidia.instances(gpu)) == (0, {})


def test_a_pod_can_end_while_its_gpu_is_lost(mig, gpu):
    mig.start(DYNAMIC)
    claim = mig.prepare("a", name(gpu, "3g.40gb", 4))
    mig.nvidia.change(gpu, state="lost")
    mig.unprepare(claim)
    mig.nvidia.change(gpu, state="ok")
    until(lambda: not mig.nvidia.mode(gpu))


def test_a_busy_gpu_keeps_its_mode(mig, gpu, node):
    mig.start(DYNAMIC)
    mig.nvidia.run(gpu, 1234, 100, 0)
    assert "its MIG mode does not change" in mig.refusal("a", name(gpu, "1g.10gb", 6))
    assert not [*node.tree.root.glob("state/mig-v1/*"), *node.tree.root.glob("state/claims/*/*")]


def test_a_mode_that_cannot_be_undone_costs_no_later_slice(mig, gpu):
    mig.start(DYNAMIC)
    first = mig.prepare("a", device := name(gpu, "3g.40gb", 4))
    mig.nvidia.run(gpu, 1234, 100, 0)  # Such as a monitor, on no slice.
    mig.unprepare(first)
    second, made = mig.prepare("b", device), mig.nvidia.made(gpu, "slice")
    mig.unprepare(mig.prepare("c", name(gpu, "1g.20gb", 0)))
    assert mig.nvidia.made(gpu, "slice") == made
    mig.unprepare(second)
    assert mig.nvidia.mode(gpu)
    mig.nvidia.change(gpu, lines=[])
    until(lambda: not mig.nvidia.mode(gpu))


def test_a_layout_made_during_a_pause_stays(mig, gpu, node):
    mig.start(DYNAMIC)
    claim = mig.prepare("a", name(gpu, "3g.40gb", 4))
    assert run("pause", *node.flags()).returncode == 0
    mig.unprepare(claim)
    mig.nvidia.forget()
    theirs = mig.nvidia.carve(gpu, "3g.40gb", 4)
    assert run("resume", *node.flags()).returncode == 0
    mig.offers(lambda names: theirs.lower() in names)
    assert not list(node.tree.root.glob("state/mig-v1/*"))


def test_a_slice_has_all_the_multiprocessors_that_it_was_offered_with(mig, gpu, api):
    mig.start(DYNAMIC)
    mig.prepare("a", device := name(gpu, "1g.20gb", 6))
    ((*_, count),) = mig.nvidia.made(gpu, "slice")
    assert count == api.devices()[device]["capacity"]["multiprocessors"]["value"] == "26"


def test_profiles_that_differ_by_a_sign_have_their_own_names():
    engines, gpu = Engines(1, 1, 1, 1, 1, 1), Gpu("GPU-1", 0, "nvidia0", "RTX PRO 6000")
    names = "1g.24gb", "1g.24gb+me", "1g.24gb-me", "1g.24gb+me.all"
    profiles = tuple(Profile(n, text, 1, 1, engines, (range(1),)) for n, text in enumerate(names))
    card = cuts.with_cuts(Card(gpu), Layout("nvidia0", True, profiles, ()), {})
    assert len({unit.hardware.dra_name for unit in to_units([card], Access(), Host())}) == 5


def test_two_instances_agree_on_whose_each_slice_is(mig, gpu, api):
    old, earlier = mig.start(DYNAMIC), mig.plugin
    first, made = mig.prepare("a", name(gpu, "3g.40gb", 4)), mig.nvidia.made(gpu, "slice")
    new = mig.start(DYNAMIC)
    second = mig.prepare("b", name(gpu, "4g.40gb", 0))
    for daemon in old, new:
        daemon.wait_for_log("offering nvidia1-4g.40gb-0")
    assert not earlier.unprepare(second)[second.uid].error
    assert mig.nvidia.made(gpu, "slice") == made
    old.stop()
    mig.unprepare(first)
    assert (mig.nvidia.mode(gpu), mig.nvidia.instances(gpu)) == (0, {})
    assert "nvidia1-gi" not in old.log + new.log


def test_admin_access_makes_nothing(mig, gpu):
    mig.start(DYNAMIC)
    device = name(gpu, "1g.10gb", 6)
    assert "admin access makes none" in mig.refusal("admin", device, adminAccess=True)
    owner = mig.prepare("owner", device)
    looks = (
        mig.prepare("admin", device, adminAccess=True),
        mig.prepare("all", name(gpu), adminAccess=True),
    )
    assert mig.container(looks[0]).nodes == mig.container(owner).nodes
    mig.unprepare(*looks)
    assert len(mig.nvidia.instances(gpu)) == 1


@pytest.mark.parametrize("has_taints", [True, False])
def test_the_xid_of_one_slice_spares_the_others(mig, gpu, api, node, has_taints):
    api.dropped = [] if has_taints else ["taints"]
    mig.start(DYNAMIC, "--health-hold-down=1h")
    ill = mig.prepare("a", device := name(gpu, "3g.40gb", 4))
    until(lambda: len(status(node)["devices"]) == 2)
    mig.nvidia.xid(gpu, 95, gi=2)

    def sound():
        return {key for key, each in api.devices().items() if "taints" not in each}

    until(lambda: device not in sound())
    assert name(gpu) not in sound()
    scheduler = Scheduler(api.slices())
    if has_taints:
        scheduler.hold(device)
    assert [scheduler.take(p) for p in ("3g.40gb", "1g.10gb")] == [name(gpu, "3g.40gb", 0), None]
    mig.unprepare(ill)
    until(lambda: not sound())  # A new layout repairs nothing.


def test_health_names_each_devices_pool(mig, gpu, api):
    mig.start(DYNAMIC)
    assert next(mig.plugin.health()).faults.keys() == api.devices().keys()


def test_no_change_of_strategy_needs_a_drain(mig, api, node):
    held, free = mig.nvidia.plug(), mig.nvidia.plug()
    mig.start("--config-file", node.configure("flags: {migStrategy: mixed}"))
    whole = api.allocate("whole", name(held), driver=DRIVER)
    mig.container(whole)
    node.configure("flags: {migStrategy: dynamic}")
    mig.offers(lambda names: names == {name(free), *every_slice(free)})
    assert "withheld" in mig.refusal("early", name(held, "1g.10gb", 6))
    mig.container(whole)
    mig.unprepare(whole)
    mig.offers(lambda names: len(names) == 52)

    piece = mig.prepare("piece", name(held, "1g.10gb", 6))
    until(lambda: len(status(node)["devices"]) == 3)
    before = mig.container(piece).nodes
    node.configure("flags: {migStrategy: mixed}")
    until(lambda: [d["name"] for d in status(node)["devices"] if d["withheld"]] == [held.node.name])
    mig.daemon.stop()
    node.start(*SERVE, "--host-root", mig.nvidia.root, *api.flags)  # The device plugin API.
    node.kubelet.wait_for(GPU, healthy(free.uuid))
    mig.plugin = node.driver_of(node.processes[-1], DRIVER)
    assert mig.container(piece).nodes == before
    mig.unprepare(piece)
    node.kubelet.wait_for(GPU, healthy(free.uuid, held.uuid))
    assert (mig.nvidia.mode(held), mig.nvidia.instances(held)) == (0, {})


@pytest.mark.parametrize("flags", [[], [DYNAMIC]], ids=["neither", "dynamic"])
def test_a_node_loads_only_the_code_that_it_uses(mig, gpu, node, api, flags):
    daemon = node.start(*mig.flags, *flags, under=["env", "PYTHONPROFILEIMPORTTIME=1"])
    mig.plugin = node.driver_of(daemon, DRIVER)
    mig.unprepare(mig.prepare("c", name(gpu)))
    assert status(node)["devices"]
    daemon.stop()
    modules = "nvidia.mig", "nvml.mig", "dra.counted", "nvidia.mps"
    assert [each in daemon.log for each in modules] == [*[bool(flags)] * 3, False]
