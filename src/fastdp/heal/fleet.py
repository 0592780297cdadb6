"""Keeps the fleet's ledger in a Lease. The server takes one write for each version of it.

No node watches the Lease. One learns of a pulled brake only when it starts or asks for a turn.
"""

import json
import random
import time
from http import HTTPStatus

from fastdp.cluster.api import Api, ApiError, Json
from fastdp.heal.brakes import Ledger, on_fleet
from fastdp.model import Error
from fastdp.settings import HealConfig

_TURNS, _BRAKE = "heal.fastdp/turns", "heal.fastdp/brake"
_ATTEMPTS = 6
# The second is the answer when another node has only just made the Lease.
_OUTRUN = HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY


class Fleet:
    """Each method raises Error if the ledger cannot be read or written."""

    def __init__(self, api: Api, node: str, rules: HealConfig) -> None:
        namespace, _, self._name = rules.lease.partition("/")
        self._api, self._node, self._rules = api, node, rules
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{self._name}"
        self.pulled = ""  # Why the brake is, as of the last call.

    def ask(self, gpu: str) -> str:
        """Takes a turn, or says why there is none."""
        for attempt in range(_ATTEMPTS):
            lease, old = self._read()
            new, refusal = on_fleet(old, f"{self._node}/{gpu}", time.time(), self._rules)
            if new == old or self._rules.dry_run or self._write(lease, new):
                return refusal
            time.sleep(random.uniform(0, 0.02 * 2**attempt))
        raise Error("too many nodes are asking for a turn at once")

    def look(self) -> None:
        self._read()

    def _read(self) -> tuple[Json, Ledger]:
        try:
            lease = self._api.get(self._path)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            lease = {"metadata": {"name": self._name}}
        annotations = lease["metadata"].get("annotations", {})
        why = annotations.get(_BRAKE)
        self.pulled = "" if why is None else why.strip()[:200] or "no reason was given"
        try:
            record = json.loads(annotations.get(_TURNS, '{"turns": {}, "waiting": {}}'))
            turns, waiting = (
                {gpu: float(at) for gpu, at in record[key].items()} for key in ("turns", "waiting")
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Error(f"remove the damaged annotation {_TURNS} from its Lease") from None
        return lease, Ledger(turns, waiting, self.pulled)

    def _write(self, lease: Json, ledger: Ledger) -> bool:
        """Returns False if another node has written since the lease was read."""
        record = {"version": 1, "turns": ledger.turns, "waiting": ledger.waiting}
        ours = {_TURNS: json.dumps(record)} | ({_BRAKE: ledger.pulled} if ledger.pulled else {})
        annotations = lease["metadata"].get("annotations", {}) | ours
        body = lease | {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
        body["metadata"] = lease["metadata"] | {"annotations": annotations}
        try:
            self._api.send("PUT", self._path, body)
        except ApiError as error:
            if error.status not in _OUTRUN:
                raise
            return False
        self.pulled = ledger.pulled
        return True
