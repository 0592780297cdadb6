"""Helm and the chart. Rendering needs no cluster."""

import json
import subprocess

import pytest
import yaml

from harness import RELEASE, REPO

CHART = REPO / "deploy/chart"
PROMTOOL = REPO / "build/prometheus/usr/bin/promtool"


def helm(*arguments, values=None):
    command = ["helm", "-n", "kube-system", *map(str, arguments), *(["-f-"] if values else [])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render_all(*arguments, **values):
    return list(yaml.safe_load_all(helm("template", "fastdp", CHART, *arguments, values=values)))


def render(*arguments, **values):
    """The last object of each kind."""
    return {each["kind"]: each for each in render_all(*arguments, **values)}


def released_chart(folder):
    """Unpacks the chart of the last release from the git history."""
    command = ["git", "archive", RELEASE, "deploy/chart"]
    archive = subprocess.run(command, cwd=REPO, capture_output=True)
    if archive.returncode:
        pytest.skip("the last release is not in this checkout's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "deploy/chart"
