"""The query server's own routes."""

import json

from fastdp.observe import exposition, graph, metrics
from fastdp.observe.http import Reply, Routes
from fastdp.observe.view import Record, View


def routes(view: View) -> Routes:
    return {
        "/metrics": lambda: Reply(metrics.render(view), content_type=exposition.CONTENT_TYPE),
        "/devices": lambda: _json(view.state()),
        "/usage": lambda: _json(view.uses_of(view.devices(view.snapshot()))),
        "/graph": lambda: Reply(graph.draw(view.devices(view.snapshot()))),
    }


def _json(fields: Record) -> Reply:
    return Reply(json.dumps(fields) + "\n", content_type="application/json")
