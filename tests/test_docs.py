"""The manual's links resolve, and its reference tables list what the source has and no more."""

import json
import re
from pathlib import Path

import pytest
import yaml

from fastdp import settings
from fastdp.cli import commands
from fastdp.config.flags import Flags
from fastdp.kinds.nvidia import configfile, options
from fastdp.parsing import document

from harness import Queried, until

REPO = Path(__file__).parent.parent
SOURCE = REPO / "src/fastdp"
PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def rows(page, *headings):
    """The code spans in the first two cells of each table row under these second-level headings."""
    sections = re.split(r"^## (.*)", prose(REPO / "docs" / page), flags=re.MULTILINE)
    text = "".join(sections[sections.index(heading) + 1] for heading in headings)
    cells = re.findall(r"^\|(.*?)\|(.*?)\|", text, re.MULTILINE)
    return [[re.findall(r"`([^`]+)`", cell) for cell in row] for row in cells]


def listed(page, *headings):
    """The names in the first column. The list is sorted, so a name that is there twice shows."""
    return sorted(name for first, _ in rows(page, *headings) for name in first)


def in_source(pattern, folder=SOURCE):
    return {each for path in folder.rglob("*.py") for each in re.findall(pattern, path.read_text())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_commands():
    expected = ["fastdp", *(f"fastdp {name}" for name in commands._COMMANDS)]
    assert listed("flags.md", "Commands") == sorted(expected)


def test_flags_and_their_defaults():
    """A flag is written `--switch`, `--name=default`, or `--name=PLACEHOLDER` if it has none."""
    spellings = [
        each for each in listed("flags.md", "Flags", "NVIDIA's settings") if each[0] == "-"
    ]
    documented = [re.sub(r"^-+|(?<==)[A-Z]+$", "", each) for each in spellings]
    raw, expected = Flags([]).raw, []
    for name in raw:  # This has the aliases too, and each knows its flag's name.
        flag = vars(Flags)[raw[name].name.replace("-", "_")]
        expected.append(f"{name}={flag.default}" if flag.argument or flag.default else name)
    assert sorted(documented) == sorted(expected)


def test_the_variables_that_fastdp_reads():
    names = listed("flags.md", "NVIDIA's settings", "Other variables")
    documented = [each.partition("=") for each in names if each[0] != "-"]
    read = in_source(r'(?:environ(?:\.\w+\(|\[)|getenv\(|_listed\()"(\w+)"')
    read |= in_source(r'"(\w+)" (?:not )?in os\.environ')
    read |= {*map(str.upper, options.PARSERS), *options._NEWER_VARIABLES.values()}
    assert sorted(name for name, _, _ in documented) == sorted(read)
    defaults = {name.lower(): default for name, _, default in documented if default}
    assert defaults.items() <= options.Options._field_defaults.items()


def test_config_keys():
    """tests/cli/test_check.py shows that the schema has the parser's keys."""
    schema = json.loads((REPO / "deploy/config.schema.json").read_text())
    definitions = schema["definitions"]

    def paths(part, prefix=""):
        if "$ref" in part:
            yield from paths(definitions[part["$ref"].rpartition("/")[2]], prefix)
        for each in (*part.get("anyOf", ()), *filter(None, [part.get("items")])):
            yield from paths(each, prefix)
        for key, each in part.get("properties", {}).items():
            yield prefix + key
            yield from paths(each, f"{prefix}{key}.")

    def with_parents(path):
        return {path.rsplit(".", count)[0] for count in range(path.count(".") + 1)}

    top = {first[0]: second for first, second in rows("config.md", "Top level") if first}
    assert top.keys() == schema["properties"].keys()
    assert set(top["devices"]) == definitions["device"]["properties"].keys()
    keys = [with_parents(each.replace("[]", "")) for each in listed("config.md", "Resources")]
    assert set().union(*keys) == set(paths(definitions["resource"]))


def test_the_keys_of_nvidias_config_file(monkeypatch):
    asked, fields = [], document.Value.fields

    def spy(value, *known):
        asked.append(known)
        return fields(value, *known)

    monkeypatch.setattr(document.Value, "fields", spy)
    configfile.parse("sharing: {mps: {resources: {name: gpu, replicas: 2}}}", "c.yaml", {})
    expected = configfile._KEYS | {"sharing.*.resources[]": asked[-1]}
    documented = {
        section: sorted(keys)
        for sections, keys in rows("config.md", "NVIDIA's file")
        for section in sections or [""]
        if keys
    }
    assert documented == {section: sorted(keys) for section, keys in expected.items()}


def test_metrics(node):
    """A family with no series may be left out of a scrape, so those in the source count too."""
    node.tree.plug()
    (node.tree.root / "proc").mkdir()
    features = "--telemetry", "--usage", "--heal=repair", "--heal-lease="
    daemon = Queried(node, *features, "--logtostderr")  # That one is ignored, with a notice.
    until(lambda: daemon.metric("notices"))
    served = re.findall(r"^# TYPE fastdp_(\w+) ", daemon.get("/metrics"), re.MULTILINE)
    name_then_help = r'"(?:fastdp_)?([a-z]+(?:_[a-z]+)+)"[:,][\s(]*"[A-Z]'
    declared = in_source(name_then_help, SOURCE / "observe")
    assert listed("observing.md", "Metrics", "Telemetry") == sorted({*served, *declared})


def test_alerts():
    groups = yaml.safe_load((REPO / "deploy/chart/files/alerts.yaml").read_text())["groups"]
    alerts = [rule["alert"] for group in groups for rule in group["rules"]]
    assert listed("observing.md", "Alerts") == sorted(alerts)


def test_health_checks():
    assert listed("health.md", "Faults") == sorted(settings.CHECKS)
