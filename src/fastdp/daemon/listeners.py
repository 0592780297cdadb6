"""Opens the HTTP ports that the flags ask for, each with its routes."""

import os
from functools import cache
from typing import TYPE_CHECKING

from fastdp.observe import http, probes
from fastdp.runtime import watchdog
from fastdp.runtime.supervisor import Supervisor
from fastdp.settings import ObserveConfig

if TYPE_CHECKING:
    from fastdp.observe.view import View


def open_probes(port: int, supervisor: Supervisor, unready: probes.Problems) -> None:
    listener = http.listen("--probe-port", os.environ.get("POD_IP") or "*", port)
    supervisor.start("probes", http.Server(listener, _probes(supervisor, unready), {}))


def open_queries(
    config: ObserveConfig, supervisor: Supervisor, unready: probes.Problems, view: "View"
) -> None:
    routes = _probes(supervisor, unready)
    if config.query_port:
        listener = http.listen("--query-port", config.query_addr, config.query_port)
        supervisor.start("queries", http.Server(listener, routes, _queries(view)))
    if config.listen:
        # The metrics are made at the first scrape, since many nodes never get one.
        metrics = cache(lambda: _queries(view.without_pods())["/metrics"])
        routes = {**routes, "/health": routes["/healthz"]}
        listener = http.listen("--listen", *config.listen)
        supervisor.start("listen", http.Server(listener, routes, {"/metrics": lambda: metrics()()}))


def _probes(supervisor: Supervisor, unready: probes.Problems) -> http.Routes:
    return probes.routes(lambda: supervisor.dead_threads() + watchdog.stuck(), unready)


def _queries(view: "View") -> http.Routes:
    from fastdp.observe import query

    return query.routes(view)
