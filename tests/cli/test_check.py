"""`fastdp check`, and the schema for editors."""

import json
import re

import jsonschema
import pytest
import yaml

from fastdp.config import file
from fastdp.config.commandline import to_config_anywhere
from fastdp.config.flags import Flags
from fastdp.parsing import document

from harness import REPO, refusal, run

SCHEMA = json.loads((REPO / "deploy/config.schema.json").read_text())
EXAMPLES = sorted(
    path for path in REPO.glob("examples/*.yaml") if re.search("^(res|dev)", path.read_text(), re.M)
)


def test_it_needs_nothing_of_the_node():
    flags = "--dev-root=/host/dev", "--cgroup-root=/host/cgroup", "--events", "--dra"
    done = run("check", *flags, "--resource", "nvidia.com/gpu", "--resource", "gpu.intel.com/xe")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "valid: nvidia.com/gpu, gpu.intel.com/xe\n"


def test_it_shows_each_pool():
    done = run("check", "--dra", "--config", REPO / "examples/pools.yaml")
    assert done.stdout.splitlines() == [
        "valid: gpu.intel.com/i915",
        "valid: nodes with pool=video serve gpu.intel.com/i915",
        "valid: nodes with kvm=true serve gpu.intel.com/i915, example.com/kvm",
    ]


@pytest.mark.parametrize(
    ("entries", "flags", "complaint"),
    [
        ("{name: a.b/c, drn: }", [], ":1: unknown key 'drn'"),
        ("{name: a.b/c, drm: , api: dra}", [], ":1: api: dra needs --dra"),
        ("{name: a.b/c, drm: , api: cdi}", [], "expected one of dra, device-plugin"),
        ("{name: a.b/c, drm: , nodeSelector: }", [], "'nodeSelector' has no labels"),
        ("{name: a.b/c, drm: , nodeSelector: [a]}", [], "expected keys and values"),
        ("{name: a.b/c, drm: , nodeSelector: {a b: c}}", [], "as Kubernetes allows them"),
        ("{name: a.b/c, drm: }, {name: a.b/c, drm: , nodeSelector: {a: b}}", [], "given twice"),
        ("{name: a.b/c, drm: , shares: 2, nodeSelector: {a: b}}", ["--dra"], "on nodes with a=b: "),
        ("{name: a.b/c, drm: , shares: 9999999}", [], "shares 9999999"),
        ("{name: a.b/c, dummy: none.json}", [], "none.json: No such file"),
        ("{name: a.b/c, drm: }", ["--share-mode"], "--share-mode needs --dra"),
    ],
)
def test_mistakes(tmp_path, entries, flags, complaint):
    (path := tmp_path / "c.yaml").write_text(f"resources: [{entries}]")
    assert complaint in refusal("check", "--config", path, *flags)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_valid_to_both(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)
    done = run("check", "--config", path, *["--dra"] * (path.name == "pools.yaml"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("entry", [{"drn": {}}, {}, {"drm": {}, "vfio": {}}, {"drm": {"x": 1}}])
def test_the_schema_refuses(entry):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"resources": [{"name": "a.b/c", **entry}]}, SCHEMA)


def test_the_schema_has_the_parsers_keys():
    asked, fields = set(), document.Value.fields

    def spy(value, *known):
        asked.add(frozenset(known))
        return fields(value, *known)

    def key_sets(part):
        if isinstance(part, dict) and "properties" in part:
            yield frozenset(part["properties"])
        for each in part.values() if isinstance(part, dict) else part:
            yield from key_sets(each) if isinstance(each, dict | list) else ()

    everything = """
        resources:
          - {name: a.b/a, drm: , extra: {devices: {path: /a}, mounts: {path: /a}}}
          - {name: a.b/b, nvidia: }
          - {name: a.b/c, vfio: }
        devices: {name: d, groups: [{paths: {path: /a}}, {usb: {vendor: 1, product: 1}}]}
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document.Value, "fields", spy)
        file.resources(everything, "c.yaml", to_config_anywhere(Flags([])))
    assert asked == set(key_sets(SCHEMA))
