"""The config file's keys, and those of --device. Each kind of device parses its own key."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from fastdp import kinds
from fastdp.host import Host
from fastdp.model import Error, Mount, Node
from fastdp.parsing import document, values
from fastdp.parsing.document import Fields, Value
from fastdp.settings import APIS, DOMAIN, POLICIES, Config, Extra, Resource

Selector = Mapping[str, str]
Matcher = Callable[[Selector], bool | None]
"""Whether this node has a selector's labels. None if that is not known yet."""

_MAX_EXPECTED = 256
_NO_DOMAIN = (
    f"no --domain is given, so devices are offered as {DOMAIN}/NAME; generic-device-plugin 0.2 and "
    "later say devic.es/NAME. Pass the --domain that your pods ask for"
)


def resources(
    text: str, path: str, config: Config, matches: Matcher = lambda _: False
) -> tuple[Resource, ...]:
    """The flags' resources, then the file's that are for this node, then those of --auto."""
    chosen = {each.name: each for each in config.resources if each not in config.auto}
    earlier: list[tuple[str, Selector]] = [(name, {}) for name in chosen]
    undecided = False
    root = document.parse(text, path)
    for fields, parse in _entries(root, config):
        resource = parse(fields, config._replace(file=path))
        if config.dra_driver(resource):
            fields.warn_of(["policy"], "under DRA, where the scheduler chooses")
        resource = replace(resource, warnings=(*resource.warnings, *root.warnings))
        root.warnings.clear()
        selector = _selector(fields)
        if any(name == resource.name and its.items() <= selector.items() for name, its in earlier):
            how = ", and the first one takes all of its nodes" if selector else ""
            raise fields.parent.error(f"the resource {resource.name} is given twice{how}")
        earlier.append((resource.name, selector))
        try:
            is_here = matches(selector) if selector else True
        except Error as error:
            raise fields.need("nodeSelector").error(f"nodeSelector: {error}") from None
        # Until the labels are known, a later entry could take devices that are this one's.
        undecided |= is_here is None
        if is_here and not undecided and resource.name not in chosen:
            _check_dummy_file(fields, resource, chosen.values())
            chosen[resource.name] = resource
    named = tuple(chosen.values())
    return named if undecided else config.with_auto(named)


def _entries(
    root: Value, config: Config
) -> Iterator[tuple[Fields, Callable[[Fields, Config], Resource]]]:
    top = root.fields("resources", "devices", "domain")
    if not (top.get("resources") or top.get("devices")):
        raise root.error("expected a list of 'resources' or of 'devices'")
    domain = top.read("domain", values.name, config.defaults.domain)
    if not top.get("devices"):
        top.warn_of(["domain"], "without 'devices'")
    for value in top.items("resources"):
        keys = "name", *kinds.KINDS, "shares", "policy", "memory", "expect", "extra"
        yield value.fields(*keys, "api", "nodeSelector"), _resource
    for value in top.items("devices"):
        yield value.fields("name", "groups", "api", "nodeSelector"), partial(_device, domain=domain)


def device_flag(text: str, config: Config) -> Resource:
    root = document.parse(text, "--device")
    resource = _device(root.fields("name", "groups", "api"), config, config.defaults.domain)
    return replace(resource, warnings=(*resource.warnings, *root.warnings))


def _selector(fields: Fields) -> Selector:
    if (written := fields.written.get("nodeSelector")) and written.is_null:
        raise written.error("'nodeSelector' has no labels; leave it out to take every node")
    pairs = written.pairs() if written else ()
    return dict(key.read(partial(_label, value=value.read(str))) for key, value in pairs)


def _label(key: str, value: str) -> tuple[str, str]:
    return values.label(f"{key}={value}")


def _check_dummy_file(fields: Fields, resource: Resource, beside: Iterable[Resource]) -> None:
    """Two resources on one node cannot both have a file's devices."""
    for other in beside:
        if resource.kind == "dummy" and other.source == resource.source:
            raise fields.need("dummy").error(f"{other.source.path} is {other.name} already")


def _avoids_dra(fields: Fields, config: Config) -> bool:
    api = fields.read("api", partial(values.choice, choices=APIS), None)
    if api == "dra" and not config.dra:
        raise fields.need("api").error("api: dra needs --dra")
    return api == "device-plugin"


def _resource(fields: Fields, config: Config) -> Resource:
    keys, defaults = list(kinds.KINDS), config.defaults
    name = fields.need("name").read(values.resource_name)
    chosen = [key for key in keys if key in fields.written]
    if len(chosen) != 1:
        raise fields.parent.error(f"{name} needs exactly one of {', '.join(map(repr, keys))}")
    key, kind = chosen[0], kinds.load(chosen[0])
    allowed = *kind.options, *["expect"] * kind.is_hardware
    for option in ("shares", "memory", "expect"):
        if (given := fields.get(option)) and option not in allowed:
            raise given.error(f"{option!r} does not go with {key!r}")
    shares, extra = fields.get("shares"), fields.get("extra")
    return Resource(
        name,
        kind.parse(fields.written[key], config),
        kind=key,
        shares=fields.read("shares", values.number, defaults.shares),
        shares_origin=f"{shares.where}: shares" if shares else "--shared-dev-num",
        policy=fields.read("policy", partial(values.choice, choices=POLICIES), defaults.policy),
        memory=fields.read("memory", values.size, None),
        expects=fields.read("expect", lambda text: (name, _expected(text)), None),
        extra=_extra(extra, config.host) if extra else Extra(),
        avoids_dra=_avoids_dra(fields, config),
    )


def _expected(text: str) -> int:
    if (count := values.number(text, least=0)) > _MAX_EXPECTED:
        raise Error(f"{count}: the most is {_MAX_EXPECTED}")
    return count


def _device(fields: Fields, config: Config, domain: str | None) -> Resource:
    """An entry in generic-device-plugin's format."""
    name = fields.need("name").read(lambda text: values.resource_name(f"{domain or DOMAIN}/{text}"))
    groups = kinds.load("groups").parse(fields.need("groups"), config)
    return Resource(
        name,
        groups,
        kind="groups",
        policy=config.defaults.policy,
        avoids_dra=_avoids_dra(fields, config),
        warnings=() if domain else (_NO_DOMAIN,),
    )


def _extra(value: Value, host: Host) -> Extra:
    def place(item: Value, option: str) -> tuple[str, str, Fields]:
        """A bare path, or keys."""
        bare = isinstance(item.content, str)
        fields = Fields(item, {"path": item}) if bare else item.fields("path", "mountPath", option)
        path = host.reported_path(fields.need("path").read(values.path))
        inside = fields.read("mountPath", values.path, path)
        return path, inside + os.path.basename(path) * inside.endswith("/"), fields

    fields = value.fields("devices", "mounts", "env")
    nodes = [place(item, "permissions") for item in fields.items("devices")]
    mounts = [place(item, "readOnly") for item in fields.items("mounts")]
    env = fields.need("env").pairs() if fields.get("env") else ()
    return Extra(
        tuple(
            Node(path, inside, permissions=more.read("permissions", values.permissions, "rw"))
            for path, inside, more in nodes
        ),
        tuple(
            Mount(path, inside, read_only=more.read("readOnly", values.boolean, True))
            for path, inside, more in mounts
        ),
        tuple({key.read(_variable): _variable_value(text) for key, text in env}.items()),
    )


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][-.\w]*", text, re.ASCII):
        raise Error(f"{text[:80]!r}: expected the name of an environment variable")
    return text


def _variable_value(value: Value) -> str:
    if "\0" in value.raw():
        raise value.error("an environment variable cannot hold a NUL")
    return value.raw()
