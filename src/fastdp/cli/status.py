"""`fastdp status`: what the running daemon sees."""

import functools
import http.client
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from fastdp.model import Error, Pod
from fastdp.observe import graph
from fastdp.observe.control import call_daemons
from fastdp.runtime.text import gibibytes, one_line, table
from fastdp.settings import Config

Record = dict[str, Any]
_HISTORY = 10  # Lines for each GPU. --json has more.


def run(config: Config, *, as_json: bool, watch: bool) -> None:
    shown = None
    while True:
        try:
            state = _ask(config)
            text = json.dumps(state, indent=None if watch else 2) if as_json else _describe(state)
        except Error as error:
            if not watch:
                raise
            text = json.dumps({"error": str(error)}) if as_json else str(error)
        if text != shown:
            clear = "\x1b[H\x1b[2J" if watch and not as_json and sys.stdout.isatty() else ""
            print(clear + text, flush=True)
            shown = text
        if not watch:
            return
        time.sleep(1)


def _ask(config: Config) -> Record:
    if config.observe.query_port:
        return _query(config)
    if answers := list(call_daemons(config.state_dir, "status")):
        return functools.reduce(_merge, answers)
    raise Error(f"no daemon runs with --state-dir {config.state_dir}")


def _query(config: Config) -> Record:
    return _get(config, "/devices") | _get(config, "/usage")


def _merge(one: Record, other: Record) -> Record:
    """Several daemons may share a state directory. In an update, two serve the same resources."""
    served = {device["resource"] for device in one["devices"]}
    devices = [device for device in other["devices"] if device["resource"] not in served]
    names = {device["name"] for device in devices}
    every = names | {device["name"] for device in one["devices"]}
    gpus = {gpu["address"]: gpu for state in (other, one) for gpu in state.get("gpus", ())}
    return {
        "devices": one["devices"] + devices,
        "other_holders": [h for h in _other_holders(one, other) if h["name"] not in every],
        **{key: _union(one.get(key, []), other.get(key, [])) for key in ("missing", "notices")},
        "unserved": [gpu for gpu in one.get("unserved", ()) if gpu in other.get("unserved", ())],
        "healing": max(one.get("healing"), other.get("healing"), key=_brakes_pulled),
        "refused_edit": one["refused_edit"] or other["refused_edit"],
        "sampled": one["sampled"] or other["sampled"],
        "usage": one["usage"] + [use for use in other["usage"] if use["device"] in names],
        "evictions": one["evictions"] + other["evictions"],
        **({"gpus": list(gpus.values())} if "gpus" in one.keys() | other.keys() else {}),
    }


def _brakes_pulled(healing: Record | None) -> int:
    """Instances share their cases, but only the one in charge knows of the brakes."""
    return len(healing["brakes"]) if healing else -1


def _union(one: list[Record], other: list[Record]) -> list[Record]:
    return one + [each for each in other if each not in one]


def _other_holders(*states: Record) -> list[Record]:
    holders = (each for state in states for each in state.get("other_holders", ()))
    return list({each["name"]: each for each in holders}.values())


def _get(config: Config, route: str) -> Record:
    address, port = config.observe.query_addr, config.observe.query_port
    address = {"0.0.0.0": "127.0.0.1", "::": "::1", "*": "127.0.0.1"}.get(address, address)
    connection = http.client.HTTPConnection(address, port, timeout=10)
    try:
        connection.request("GET", route)
        state = json.load(connection.getresponse())
    except (OSError, http.client.HTTPException, ValueError):
        state = None
    finally:
        connection.close()
    if not isinstance(state, dict) or route[1:] not in state:
        raise Error(f"no fastdp answers at {address} port {port}: it needs --query-port {port}")
    return state


def _describe(state: Record) -> str:
    devices, parts = state["devices"], []
    if edit := state.get("refused_edit"):
        parts.append(one_line(f"A config edit is refused, since {edit['since']}: {edit['reason']}"))
    held = devices + _other_holders(state)
    headings = "DEVICE", "ADDRESS", "MODEL", "RESOURCE", "IN USE", "HEALTH"
    parts.append(table([headings, *map(_device, devices)]) if devices else "No devices.")
    for device in (each for each in devices if each.get("withheld")):
        parts.append(one_line(f"{device['name']} is withheld: {device['withheld']['reason']}."))
    for name, fault in ((d["name"], f) for d in _other_holders(state) for f in d["faults"]):
        parts.append(one_line(f"{name} is in no resource, and is unhealthy: {fault['reason']}."))
    if lines := list(map(one_line, _problems(state))):
        parts.append("\n".join(lines))
    if healing := state.get("healing"):
        parts.extend(_healing(healing))
    if pods := _pods(held, state["usage"]):
        heads = "POD", "CONTAINER", "DEVICE", "SHARE", "BUSY", "MEMORY", "LIMIT", "ENFORCED", "NOTE"
        parts.append(table([heads, *pods]))
    if claims := [_claim(device, claim) for device in held for claim in device["claims"]]:
        parts.append(table([("CLAIM", "DEVICE", "SHARE", "MEMORY"), *claims]))
    if evictions := list(map(_eviction, state.get("evictions", ()))):
        parts.append(table([("EVICTED", "DEVICE", "OVER", "AT"), *evictions]))
    if any(device["shares_in_use"] is None for device in devices):
        parts.append("Who holds what is unknown: the kubelet's pod resources API has not answered.")
    if any(device["address"] for device in devices):
        parts.append(graph.draw(devices).rstrip())
    return "\n\n".join(parts)


def _healing(healing: Record) -> Iterator[str]:
    yield f"Healing: {', '.join(healing['means'])}{', as a dry run' * healing['dry_run']}."
    for gpu in healing["devices"]:
        name, note = gpu["address"] or gpu["name"], gpu["note"] and f": {gpu['note']}"
        lines = [f"{gpu['name']}{f' ({name})' * bool(gpu['address'])} is {gpu['state']}{note}."]
        lines += [f"  {each['time']}  {each['text']}" for each in gpu["history"][-_HISTORY:]]
        yield "\n".join(map(one_line, lines))


def _problems(state: Record) -> Iterator[str]:
    for gpu in state.get("missing", ()):
        name, where = gpu["address"] or gpu["name"], f" ({gpu['address']})" * bool(gpu["address"])
        yield (
            f"{gpu['name']}{where} of {gpu['resource']} is missing. "
            f"If it was removed on purpose, run `fastdp clear {name}`."
        )
    for gpu in state.get("unserved", ()):
        yield f"The GPU at {gpu['address']} is not served: {gpu['reason']}."
    for gpu in state.get("gpus", ()):
        for idle in gpu["idle"]:
            pod = Pod(idle["namespace"], idle["pod"])
            yield f"{gpu['name']} is idle: {pod} has not used it since {idle['since']}."
    for notice in state.get("notices", ()):
        yield f"{notice['reason']}, since {notice['since']}: {notice['message']}."


def _device(device: Record) -> tuple[object, ...]:
    in_use = "?" if device["shares_in_use"] is None else f"{device['shares_in_use']:g}"
    faults = "; ".join(map(_fault, device["faults"]))
    return (
        *(device[key] for key in ("name", "address", "model", "resource")),
        f"{in_use}/{device['shares']}",
        f"Unhealthy: {faults}" if faults else "Withheld" if device.get("withheld") else "Healthy",
    )


def _fault(fault: Record) -> str:
    cure = f", cure: {fault['cure']}" if fault.get("cure") else ""
    return f"{fault['reason']} (since {fault['since']}{cure})"


def _claim(device: Record, claim: Record) -> tuple[object, ...]:
    memory = claim["memory_bytes"] and gibibytes(claim["memory_bytes"])
    return f"{claim['namespace']}/{claim['claim']}", device["name"], f"{claim['share']:.0%}", memory


def _eviction(each: Record) -> tuple[object, ...]:
    return f"{each['namespace']}/{each['pod']}", each["device"], each["of"], each["time"]


def _pods(devices: list[Record], usage: list[Record]) -> list[tuple[object, ...]]:
    def key(record: Record, device: str) -> tuple[str, str, str]:
        return str(Pod(record["namespace"], record["pod"])), record["container"], device

    rows = {key(pod, device["name"]): pod for device in devices for pod in device["pods"]}
    for use in usage:
        where = key(use, use["device"] or use["address"])
        rows[where] = rows.get(where, {}) | use
    return [(*where, *_pod(row)) for where, row in sorted(rows.items())]


def _pod(row: Record) -> tuple[object, ...]:
    engines, memory = row.get("engines"), row.get("memory_bytes")
    busiest = max(engines, key=engines.get) if engines else None
    notes = [f"claim {claim}" for claim in row.get("claims", ())]
    notes += [f"on earlier terms, as {row['held_as']}"] if row.get("on_earlier_terms") else []
    notes += [f"over its {kind} share" for kind in row.get("over_share", ())]
    notes += row.get("enforcement_notes", ())
    limit = row.get("memory_limit_bytes")
    return (
        None if row["share"] is None else f"{row['share']:.0%}",
        f"{engines[busiest]:.0%} {busiest}" if engines else None,
        gibibytes(sum(memory.values())) if memory else None,
        gibibytes(limit) if limit else None,
        ",".join(row.get("enforced_by", ())) or "no",
        ", ".join(notes),
    )
