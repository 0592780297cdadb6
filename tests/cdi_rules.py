"""The rules by which a container runtime accepts a CDI spec. One breach voids the whole file."""

import json
import os
import re

_NAME = r"[A-Za-z0-9]([-.:\w]*[A-Za-z0-9])?"
_KIND = r"[A-Za-z][-.\w]*[A-Za-z0-9]/[A-Za-z][-\w]{0,61}[A-Za-z0-9]"


def check(path):
    spec = json.loads(path.read_text())
    common = [spec.pop("containerEdits")] if "containerEdits" in spec else []
    assert spec.keys() == {"cdiVersion", "kind", "devices"}
    assert re.fullmatch(_KIND, spec["kind"], re.ASCII)
    names = [device["name"] for device in spec["devices"]]
    assert 0 < len(names) == len(set(names))
    assert all(re.fullmatch(_NAME, name, re.ASCII) for name in names)
    for edits in (*common, *(device["containerEdits"] for device in spec["devices"])):
        assert any(edits.values())
        assert edits.keys() <= {"deviceNodes", "mounts", "env", "additionalGids", "hooks"}
        assert spec["cdiVersion"] >= ("0.7.0" if "additionalGids" in edits else "0.5.0")
        assert all(variable.find("=") > 0 for variable in edits.get("env", ()))
        assert all(m["hostPath"] and m["containerPath"] for m in edits.get("mounts", ()))
        assert all(h["hookName"] == "createContainer" and h["path"] for h in edits.get("hooks", ()))
        for node in edits.get("deviceNodes", ()):
            assert node["path"]
            assert set(node["permissions"]) <= set("rwm")
            if "hostPath" not in node:  # The runtime makes it.
                assert (node["type"], node["major"] > 0, node["minor"] >= 0) == ("c", True, True)
                continue
            # The runtime calls lstat on the node, and wants a device.
            assert not os.path.islink(node["hostPath"])
            assert not os.path.isdir(node["hostPath"])
