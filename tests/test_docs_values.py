"""docs/values.md names every value of the chart, and no other."""

import re
from pathlib import Path

import yaml

REPO = Path(__file__).parent.parent
KUBERNETES_OWN = {"resources", "updateStrategy", "nodeSelector"}  # Kubernetes documents their keys.


def names(values, prefix=""):
    for key, value in values.items():
        if value and isinstance(value, dict) and prefix + key not in KUBERNETES_OWN:
            yield from names(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def test_the_table_has_each_value_once():
    first_cells = re.findall(r"^\|([^|]*)\|", (REPO / "docs/values.md").read_text(), re.MULTILINE)
    documented = re.findall(r"`([^`]+)`", "".join(first_cells))
    values = yaml.safe_load((REPO / "deploy/chart/values.yaml").read_text())
    assert sorted(documented) == sorted(names(values))
