"""/healthz and /readyz."""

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
