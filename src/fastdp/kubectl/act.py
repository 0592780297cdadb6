"""`cordon`, `drain`, `uncordon` and `clear`. Each ends once the node's report shows its work."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from fastdp.kubectl import gpus
from fastdp.kubectl.client import Client, path_of
from fastdp.kubectl.fleet import NODES, Fleet, Node
from fastdp.kubectl.gpus import Gpu
from fastdp.kubectl.options import Options
from fastdp.kubectl.output import age, say, some, warn
from fastdp.model import Error
from fastdp.report import CORDON, DRAIN, REQUEST, Report, Request

_POLL = 0.25  # Seconds.
_MAX_REASON = 512


def cordon(client: Client, given: Options) -> None:
    target = _Target(client, given)
    gpu = target.cordon(CORDON, given.reason)
    if pods := [each.pod for each in gpu.device.holders]:
        say(f"{some(pods)} may go on using it")


def drain(client: Client, given: Options) -> None:
    target = _Target(client, given)
    if "evict" not in target.report.features:
        raise Error(f"{given.node} needs evict in the chart value heal.means (--heal evict)")
    if "dry-run" in target.report.features:
        raise Error(
            f"{given.node} evicts nothing with the chart value heal.dryRun (--heal-dry-run)"
        )
    if (gpu := target.gpu()).device.unserved:
        raise Error(f"{gpu} is not served, so there is nothing to drain: cordon it instead")
    gpu = target.cordon(DRAIN, given.reason)
    shown: Mapping[str, bool] = {}
    for _ in target.reports("it stays cordoned, and the drain goes on"):
        if (waits := target.gpu().device.waits) is None:
            raise Error(f"{gpu} is no longer being drained")
        for line in sorted(waits.keys() - shown.keys()):
            say(line)
        if not (shown := waits):
            break
        if all(waits.values()):
            raise Error(f"{gpu} stays cordoned, and has pods that fastdp may not evict")
    say(f"{gpu} drained")


def uncordon(client: Client, given: Options) -> None:
    target = _Target(client, given)
    before = target.gpu()
    keys = [prefix + name for prefix in (CORDON, DRAIN) for name in before.device.cordons]
    files = target.ask("uncordon", dict.fromkeys(keys), "it may still be cordoned: run this again")
    gpu = target.gpu()
    if left := [fault.reason for fault in gpu.device.faults if fault.check == "cordon"]:
        raise Error(f"{gpu} is still {'; '.join(left)}")
    if not (keys or files):
        raise Error(f"{gpu} was not cordoned")
    say(f"{gpu} uncordoned")
    if gpu.device.faults or gpu.device.withheld or gpu.device.missing:
        warn(f"it stays out of service: {gpu.reason}")


def clear(client: Client, given: Options) -> None:
    target = _Target(client, given)
    gpu, answer = target.gpu(), target.ask("clear", {}, "nothing is known to be cleared")
    try:
        results = msgspec.convert(answer, list[tuple[str, str, str]])
    except msgspec.ValidationError as error:
        raise Error(f"cannot read the answer of {given.node}: {error}") from None
    remaining = "; ".join(dict.fromkeys(each[2] for each in results if each[2]))
    if not (ended := "; ".join(each[1] for each in results if each[1])):
        why = remaining and f", but is out of service: {remaining}"
        raise Error(f"{gpu} has no lasting fault to clear{why}")
    say(f"{gpu} cleared: {ended}")
    if gpu.device.missing and (pods := [each.pod for each in gpu.device.holders]):
        warn(f"it is gone, but still held by {some(pods)}")
    if remaining:
        warn(f"it stays out of service: {remaining}")


class _Target:
    """One device of one node."""

    def __init__(self, client: Client, given: Options) -> None:
        self._client, self._name, self._timeout = client, given.node, given.timeout
        self._fleet = Fleet.reporting(client, names=[given.node])
        self._deadline = time.monotonic() + given.timeout
        if silence := self._fleet.silence(self._node):
            if not self._node.report:
                raise Error(f"{given.node} cannot act, since {silence}")
            # A cordon is worth setting even so: the node obeys it when it returns.
            warn(f"{given.node} may not answer, since {silence}")
        device = gpus.named(self._fleet, self._node, given.device).device
        self._device = device.alias or device.address  # Its name may pass to another GPU.

    @property
    def report(self) -> Report:
        return self._node.report or Report()

    def gpu(self) -> Gpu:
        return gpus.named(self._fleet, self._node, self._device)

    def cordon(self, prefix: str, reason: str) -> Gpu:
        """With no reason, it keeps an earlier one."""
        if len(reason) > _MAX_REASON:
            raise Error(f"--reason: longer than the limit of {_MAX_REASON} characters")
        name = self._device.replace(":", "-")  # An annotation's key cannot have a colon.
        earlier, stored = self._cordoned(), self._node.metadata.annotations
        reason = reason or stored.get(DRAIN + name) or stored.get(CORDON + name, "")
        self.ask("look_again", {prefix + name: reason}, "it will cordon when it reads the Node")
        gpu = self.gpu()
        if name not in gpu.device.cordons or gpu.health in ("Healthy", "Withheld"):
            raise Error(f"{self._name} has read the annotation {prefix}{name}, but not applied it")
        others = sorted(self._cordoned() - earlier - {gpu.device.name})
        say(f"{gpu} cordoned" + (f", and with it {some(others)}" if others else ""))
        return gpu

    def ask(self, verb: str, annotations: Mapping[str, str | None], if_silent: str) -> Any:
        """The report that has the answer also shows what the node made of the annotations."""
        key, asked = REQUEST + os.urandom(6).hex(), ""
        try:
            for report in self.reports(if_silent):
                if answer := report.answers.get(key):
                    break
                if report.instance != asked:  # The last one may have gone before it heard.
                    asked, request = report.instance, Request(report.instance, verb, self._device)
                    self._annotate({**annotations, key: msgspec.json.encode(request).decode()})
        finally:
            with contextlib.suppress(Error):  # A request that stays is never obeyed again.
                self._annotate({key: None})
        if answer and answer.error:
            raise Error(answer.error)
        return answer and answer.result

    def reports(self, if_silent: str) -> Iterator[Report]:
        """The last one that was read, and then newer ones. Raises Error when the time is up."""
        while True:
            yield self.report
            if time.monotonic() > self._deadline:
                raise Error(
                    f"{self._name} has not finished within {age(self._timeout)}: {if_silent}"
                )
            try:
                time.sleep(_POLL)
            except KeyboardInterrupt:
                warn(f"interrupted: {if_silent}")
                raise
            rows, _ = self._client.table(NODES, fieldSelector=f"metadata.name={self._name}")
            if not rows:
                raise Error(f"{self._name} was deleted")
            self._fleet.note("", rows[0])

    def _cordoned(self) -> set[str]:
        return {d.name for d in self.report.devices if any(f.check == "cordon" for f in d.faults)}

    @property
    def _node(self) -> Node:
        return self._fleet.nodes[self._name]

    def _annotate(self, annotations: Mapping[str, str | None]) -> None:
        body = {"metadata": {"annotations": annotations}}
        self._client.send("PATCH", path_of("nodes", self._name), body)
