"""Prometheus's text format. prometheus_client takes several times as long to write it."""

from collections.abc import Iterable, Mapping
from itertools import chain

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Series = tuple[str, str, float]
"""A name without the prefix, what `labels` returned, and the value."""


def labels(**values: object) -> str:
    """Encodes them once for many series. Two results may be added together."""
    return "".join([f',{name}="{_escape(str(value or ""))}"' for name, value in values.items()])


def write(helps: Mapping[str, str], histograms: Mapping[str, str], series: Iterable[Series]) -> str:
    """The first two arguments have each family's help. A counter's name ends in `_total`."""
    lines = {}
    for name, text in {**helps, **histograms}.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        kind = "histogram" if name in histograms else kind
        lines[name] = [f"# HELP fastdp_{name} {text}\n# TYPE fastdp_{name} {kind}\n"]
    for name, encoded, value in series:
        family = lines.get(name) or lines[name.rpartition("_")[0]]  # As in `_bucket` and `_sum`.
        if encoded:
            family.append(f"fastdp_{name}{{{encoded[1:]}}} {float(value)!r}\n")
        else:
            family.append(f"fastdp_{name} {float(value)!r}\n")
    return "".join(chain.from_iterable(lines.values()))


def histogram(
    name: str, common: str, bounds: Iterable[float], counts: Iterable[int], total: float
) -> Iterable[Series]:
    """`counts` has each bucket's own count, and then that of the values above every bound."""
    so_far = 0
    for bound, count in zip([*map(float, bounds), "+Inf"], counts, strict=True):
        so_far += count
        yield f"{name}_bucket", common + labels(le=bound), so_far
    yield f"{name}_count", common, so_far
    yield f"{name}_sum", common, total


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
