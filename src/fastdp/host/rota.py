"""Spreads a search of every process over several samples, on a node that has many."""

from collections.abc import Callable, Mapping, Set
from itertools import islice
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

AT_ONCE = 200  # Up to this many are all looked at in every round.
ROUNDS = 10  # With more, they take turns, so that each has a look in about this many rounds.


class Rota(Generic[K, V]):
    """Remembers what `look` found for each key. For one thread."""

    def __init__(self, look: Callable[[K], V], *, is_thorough: bool) -> None:
        """If it is thorough, it looks at every key in every round."""
        self._look, self._is_thorough = look, is_thorough
        self._found: dict[K, V] = {}  # The oldest look comes first.

    def round(self, keys: Set[K]) -> Mapping[K, V]:
        """Looks at the new keys and at those whose turn it is, and forgets those that have gone."""
        kept = (pair for pair in self._found.items() if pair[0] in keys)
        quota = max(AT_ONCE, len(keys) // ROUNDS + 1)
        found = {} if self._is_thorough else dict(islice(kept, quota, None))
        found |= {key: self._look(key) for key in keys if key not in found}
        self._found = found
        return found
