"""/healthz and /readyz. A probe that fails answers 503, with the reasons.

/healthz fails only for what a restart could fix, such as a scan, a registration or an Allocate
that hangs. So it ignores a kubelet or an API server that is down, a sensor that does not answer,
an unread log, an invalid config, and a disk that is full or hangs.

/readyz also passes on a node with no devices, unless another instance offers some there.
"""

from collections.abc import Callable, Sequence
from http import HTTPStatus

from fastdp.observe.http import Reply, Routes

Problems = Callable[[], Sequence[str]]


def routes(unhealthy: Problems, unready: Problems) -> Routes:
    return {"/healthz": lambda: _reply(unhealthy()), "/readyz": lambda: _reply(unready())}


def _reply(problems: Sequence[str]) -> Reply:
    if problems:
        return Reply("".join(f"{each}\n" for each in problems), HTTPStatus.SERVICE_UNAVAILABLE)
    return Reply("ok\n")
