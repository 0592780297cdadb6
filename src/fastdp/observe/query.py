"""The query server's own routes."""

import json

from fastdp.observe import graph, metrics
from fastdp.observe.http import Reply, Routes
from fastdp.observe.view import View


def routes(view: View) -> Routes:
    scrape = metrics.Metrics(view)
    return {
        "/metrics": lambda: Reply(scrape.render(), content_type=metrics.CONTENT_TYPE),
        "/devices": lambda: _json(devices=view.devices()),
        "/usage": lambda: _json(sampled=bool(view.uses), usage=view.usage(view.devices())),
        "/graph": lambda: Reply(graph.draw(view.devices())),
    }


def _json(**fields: object) -> Reply:
    return Reply(json.dumps(fields) + "\n", content_type="application/json")
