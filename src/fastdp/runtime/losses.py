"""Counts what the process had to drop, for the metrics."""

from collections import Counter

LOSSES: Counter[str] = Counter()
"""By the name of the metric. Each count has one writer at a time."""
