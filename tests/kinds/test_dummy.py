import json

import pytest

from fastdp import Error
from fastdp.kinds import dummy

from harness import healthy, listed, refusal

GPU = "nvidia.com/gpu"
TWO = '[{"name": "dev_1"},\n{"name": "dev_2", "health": "Unhealthy"}]\n'


def listing(*names):
    return json.dumps([{"name": name} for name in names])


@pytest.fixture
def file(tmp_path):
    (tmp_path / "devices.json").write_text(TWO)
    return tmp_path / "devices.json"


def serve(node, file, *flags):
    daemon = node.start("--resource", GPU, "--dummy-devices", file, *flags)
    node.kubelet.wait_for(GPU)
    return daemon


def test_serves_the_file_and_edits_in_place(node, file):
    serve(node, file)
    node.kubelet.wait_for(GPU, listed({"dev_1": True, "dev_2": False}))
    file.write_text(listing("dev_1", "dev_2"))
    node.kubelet.wait_for(GPU, healthy("dev_1", "dev_2"))
    assert node.kubelet.allocate(GPU, ["dev_2", "dev_1"]).env == {"DUMMY_DEVICES": "dev_1,dev_2"}


def test_shares(node, file):
    serve(node, file, "--shared-dev-num", 2)
    node.kubelet.wait_for(GPU, healthy("dev_1-0", "dev_1-1"))
    assert node.kubelet.allocate(GPU, ["dev_1-0", "dev_1-1"]).env == {"DUMMY_DEVICES": "dev_1"}


def test_edits_by_rename(node, file):
    serve(node, file)
    for name in "abc":
        file.with_name("new").write_text(listing(name))
        file.with_name("new").rename(file)
        node.kubelet.wait_for(GPU, listed({name: True}))


def test_edits_by_configmap_swap(node, tmp_path):
    def swap(name):
        (tmp_path / f"..{name}").mkdir()
        (tmp_path / f"..{name}/devices.json").write_text(listing(name))
        (tmp_path / "..data_tmp").symlink_to(f"..{name}")
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    swap("first")
    (tmp_path / "devices.json").symlink_to("..data/devices.json")
    serve(node, tmp_path / "devices.json")
    for name in ("second", "third"):
        swap(name)
        node.kubelet.wait_for(GPU, listed({name: True}))


def test_a_broken_edit_keeps_the_last_good_list(node, file):
    daemon = serve(node, file)
    file.write_text('[{"name": "a"},\n oops')
    daemon.wait_for_log(f"{file}:2: not JSON at 'oops'")
    file.unlink()
    daemon.wait_for_log(f"{file}: No such file")
    assert node.kubelet.allocate(GPU, ["dev_1"]).env
    file.write_text(listing("mended"))
    node.kubelet.wait_for(GPU, listed({"mended": True}))
    assert len(node.kubelet.lists(GPU)) == 2


def test_a_bad_file_at_start_is_one_line(node, file):
    file.write_text('[{"name": "a", "health": "fine"}]')
    line = refusal(*node.flags(), "--resource", GPU, "--dummy-devices", file)
    assert line.startswith(f'fastdp: {file}: device 1: the health "fine"')


@pytest.mark.parametrize(
    "data",
    [
        TWO.encode("utf-8-sig"),
        TWO.encode("utf-16"),
        TWO.replace("\n", "\r\n").encode(),
        b'[{"Name": " dev_1 ", "health": null}, {"NAME ": "dev_2", "Health": "unhealthy "}]',
    ],
)
def test_files_as_people_save_them(file, data):
    clean = dummy.read(str(file), 1)
    file.write_bytes(data)
    assert dummy.read(str(file), 1) == clean


BAD = {
    "the end of the file": b"",
    "expected a list": b'{"name": "a"}',
    'device 1: expected an object like {"name": "dev_1"}, found "a"': b'["a"]',
    'no "name"': b"[{}]",
    'unknown key "helth"': b'[{"name": "a", "helth": "Unhealthy"}]',
    "given twice": b'[{"name": "a", "name": "b"}]',
    "must be text, not false": b'[{"name": "a", "health": false}]',
    "two devices have the name 'a'": listing("a", "a").encode(),
    "has a comma": listing("a,b").encode(),
    "unprintable": listing("\ud800").encode(),
    "1 to 63": listing("x" * 64).encode(),
    "4 MiB": listing(*(f"{n:063}" for n in range(60000))).encode(),
    "nested too deeply": b"[" * 1000000,
    "larger than the limit": b" " * (dummy.MAX_FILE_BYTES + 1),
    ":2: not UTF-8": b'[\n{"name": "\xe9"}]',
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files(file, message):
    file.write_bytes(BAD[message])
    with pytest.raises(Error) as raised:
        dummy.read(str(file), 1)
    assert str(raised.value).startswith(str(file))
    assert message in str(raised.value)
