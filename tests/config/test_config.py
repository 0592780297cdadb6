"""Reading the config file."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdp import Error, Mount, Node
from fastdp.config import file
from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.kinds.drm.selection import Selector
from fastdp.kinds.dummy import DummyFile
from fastdp.parsing import document
from fastdp.settings import Extra, Resource

from harness import REPO

CONFIG = to_config(Flags(["--config", "/etc/c.yaml"]))
EXAMPLE = (REPO / "examples/gpus.yaml").read_text()


def load(text, config=CONFIG):
    return file.resources(text, "/etc/c.yaml", config)


def one(keys):
    (resource,) = load(f"resources: [{{name: a.b/c, {keys}}}]")
    return resource


def test_the_example():
    assert load(EXAMPLE) == (
        Resource("gpu.intel.com/igpu", Selector(device_ids={0x9A49}), 4, "balanced"),
        Resource("gpu.intel.com/arc", Selector(addresses={"0000:03:00.0"}), memory=16 << 30),
        Resource("example.com/test", DummyFile("/etc/dummy-devices.json")),
    )


def test_json_with_tabs_reads_the_same():
    assert load(json.dumps(yaml.safe_load(EXAMPLE), indent="\t")) == load(EXAMPLE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "c").write_bytes(EXAMPLE.replace("\n", " \r\n").encode(encoding))
    assert load(document.read(str(tmp_path / "c"))) == load(EXAMPLE)


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ("device_ids: [0x9A49, '0x9a49', 9a49, 39497]", {"device_ids": {0x9A49}}),
        ("device_ids: [0412, 1912, 1e10]", {"device_ids": {0x412, 0x1912, 0x1E10}}),
        ("Device-IDs: '0x1, 0x2'", {"device_ids": {1, 2}}),
        ("device_ids: []", {"device_ids": set()}),
        ("addresses: [0000:03:00.0, 00:02.0]", {"addresses": {"0000:03:00.0", "0000:00:02.0"}}),
        ("addresses: 0000:4D:00.1", {"addresses": {"0000:4d:00.1"}}),
        (
            "exclude: [03:00.0, 0x56a0, fb000000.gpu]",
            {"exclude": {"0000:03:00.0", 0x56A0, "fb000000.gpu"}},
        ),
        ("vendor: 8086, driver: no, sriov: VF", {"vendor": 0x8086, "driver": "no", "sriov": "vf"}),
        ("vendor: AMD, exclude: ", {"vendor": 0x1002}),
        (
            "exclude: [00000000:4D:00.0, 0000-03-00-0-0x56a0, 10000:e1:00.0]",
            {"exclude": {"0000:4d:00.0", "0000:03:00.0", "10000:e1:00.0"}},
        ),
    ],
)
def test_values_mean_what_a_person_meant(keys, meant):
    assert one(f"drm: {{{keys}}}").source == Selector(**meant)


@pytest.mark.parametrize(
    ("text", "size"), [("16Gi", 16 << 30), ("16 GiB", 16 << 30), ("1.5g", 1_500_000_000)]
)
def test_sizes(text, size):
    assert one(f"drm: {{}}, shares: 010, memory: {text}") == Resource(
        "a.b/c", Selector(), shares=10, memory=size
    )


def test_extra_keeps_text_as_text():
    extra = one(
        """drm: , extra: {
          devices: [/dev/a, {path: /dev/b, mountPath: /dev/x/, permissions: r}],
          mounts: [/lib/a, {path: /lib/b, mountPath: /b, readOnly: no}],
          env: {A: 1.10, B: no, C: null, D: " 007 ", E: "\\ud83d\\ude00", F: 12:30}}"""
    ).extra
    assert extra == Extra(
        (Node("/dev/a"), Node("/dev/b", "/dev/x/b", permissions="r")),
        (Mount("/lib/a"), Mount("/lib/b", "/b", read_only=False)),
        tuple(zip("ABCDEF", ["1.10", "no", "null", " 007 ", "😀", "12:30"], strict=True)),
    )


def test_anchors_and_merges():
    first, second = load(
        "resources:\n- &base {name: a.b/c, drm: {driver: xe}, shares: 2}\n"
        "- {<<: *base, name: a.b/d, shares: 3}\n"
    )
    assert (second.name, second.source, second.shares) == ("a.b/d", first.source, 3)


def test_flags_give_the_defaults():
    flags = ["--config=/c", "-shared-dev-num=7", "-allocation-policy=packed", "-deny-ids=1"]
    igpu, arc, _ = load(EXAMPLE, to_config(Flags(flags)))
    assert (igpu.shares, igpu.policy, arc.shares, arc.policy) == (4, "balanced", 7, "packed")
    assert arc.source.deny_ids == {1}


HEAD = "resources:\n- name: a.b/c\n"
BOMB = "resources:\n- &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"- &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)
BAD = {
    ":3: unknown key 'sharez'; did you mean 'shares'?": HEAD + "  sharez: 2",
    ":4: unknown key 'adress'; did you mean 'addresses'?": HEAD + "  drm:\n    adress: x",
    ":1: unknown key 'resource'; did you mean 'resources'?": "resource: []",
    ":4: 'drm' is given twice": HEAD + "  drm: {}\n  drm: {}",
    ":4: 'shares' is given twice": HEAD + "  shares: 1\n  Shares: 2",
    ":2: a.b/c needs exactly one of": HEAD,
    ":4: '0': expected a whole number": HEAD + "  drm: {}\n  shares: 0",
    ":4: '16': expected a size like 16Gi": HEAD + "  drm: {}\n  memory: 16",
    ":3: '0000:03:00': expected a bus address": HEAD + "  drm: {addresses: ['0000:03:00']}",
    ":3: 'card0': expected a bus address": HEAD + "  drm: {exclude: card0}",
    ":3: '0x56a00': expected": HEAD + "  drm: {exclude: 0x56a00}",
    ":3: 'pci-0000:03:00.0': expected": HEAD + "  drm: {exclude: [pci-0000:03:00.0]}",
    ":3: 'driver' has no value": HEAD + "  drm: {driver: ''}",
    ":3: 'vendor' has no value": HEAD + "  drm: {vendor: }",
    ":3: 'i915,xe': expected one name": HEAD + "  drm: {driver: 'i915,xe'}",
    ":3: expected at least one group": HEAD + "  groups: []",
    ":3: expected keys and values, found 'i915'": HEAD + "  drm: i915",
    ":4: the resource a.b/c is given twice": HEAD + "  drm:\n- {name: a.b/c, drm: }",
    ":4: /etc/d is a.b/c already": HEAD + "  dummy: d\n- {name: a.b/e, dummy: ./d}",
    ":2: 'gpu' is not a resource name": "resources:\n- {name: gpu, drm: }",
    ":1: a group needs either": "devices: [{name: a, groups: [{count: 1}]}]",
    ":1: 'ttyS0': expected an absolute path": "devices: {name: a, groups: {paths: {path: ttyS0}}}",
    ":1: count 99999": "devices: [{name: a, groups: {count: 99999, paths: {path: /a}}}]",
    ":3: not YAML or JSON": HEAD + "\tdrm: {}",
    ":3: special characters": HEAD + "\0",
    ":4: a second document": HEAD + "---\nx: 1",
    ": it is empty": "# nothing\n",
    ":1: expected a list of 'resources'": "resources:",
    ":1: unknown alias *a": "resources: &a [*a]",
    ": an escape names": '"\\U00110000"',
    ":1: nested deeper than the limit of 16": "[" * 100_000,
    ":6: more than the limit of 20000 values": BOMB,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files(message):
    with pytest.raises(Error) as raised:
        load(BAD[message])
    assert str(raised.value).startswith(f"/etc/c.yaml{message}")


def test_a_large_file_is_refused(tmp_path):
    (tmp_path / "c").write_text("#" * (document.MAX_BYTES + 1))
    with pytest.raises(Error, match="larger than the limit of 256 KiB"):
        document.read(str(tmp_path / "c"))


def assert_valid_or_one_clear_error(text):
    try:
        resources, message = load(text), None
    except Error as error:
        resources, message = (), str(error)
    assert message is None or (message.startswith("/etc/c.yaml:") and "\n" not in message)
    assert len({each.name for each in set(resources)}) == len(resources)
    assert all(each.shares >= 1 and each.memory != 0 for each in resources)


EXAMPLES = [path.read_text() for path in sorted((REPO / "examples").glob("*.yaml"))]


@settings(max_examples=400)
@given(st.sampled_from(EXAMPLES), st.data())
def test_any_slip_of_the_keyboard(text, data):
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 12))
    typed = data.draw(st.text(" \n\t-:,[]{}&*!?|>'\"\\#%<~0x.é", max_size=4))
    assert_valid_or_one_clear_error(text[:start] + typed + text[end:])


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["path", "name", "drm", "<<"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.sampled_from(EXAMPLES), anything, st.data())
def test_any_value_in_any_place(text, value, data):
    here = root = yaml.safe_load(text)
    while True:
        key = data.draw(st.sampled_from(list(here if isinstance(here, dict) else range(len(here)))))
        if not isinstance(here[key], dict | list) or data.draw(st.integers(0, 4)) == 4:
            break
        here = here[key]
    here[key] = value
    assert_valid_or_one_clear_error(json.dumps(root))
