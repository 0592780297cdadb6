"""`fastdp check`: whether the flags and the config are valid. It needs no hardware or cluster."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial

from fastdp.config import file, load
from fastdp.daemon.advice import warnings
from fastdp.daemon.sources import Kinds
from fastdp.daemon.survey import try_out
from fastdp.host import Host
from fastdp.model import Error
from fastdp.runtime.text import one_line
from fastdp.settings import Config, Resource


def run(config: Config) -> None:
    with tempfile.TemporaryDirectory() as empty_node:
        config = config._replace(host=Host(empty_node))
        for selector, resources in _pools(config):
            pool = ",".join(map("=".join, selector.items()))
            try:
                _check(config, resources)
            except Error as error:
                raise Error(f"on nodes with {pool}: {error}" if pool else str(error)) from None
            names = ", ".join(each.name for each in resources) or "nothing"
            print(
                one_line(f"valid: nodes with {pool} serve {names}" if pool else f"valid: {names}")
            )


def _pools(config: Config) -> Iterator[tuple[file.Selector, Sequence[Resource]]]:
    """The resources of a node with no labels, and of one with each nodeSelector's."""
    texts, selectors = load.read(config), list[file.Selector]()

    def note(selector: file.Selector) -> bool:
        if selector not in selectors and "*" not in selector.values():
            selectors.append(selector)
        return False

    if (common := load.resources(texts, config, note)) or not selectors:
        yield {}, common
    for selector in selectors:
        yield selector, load.resources(texts, config, partial(load.matches, selector))


def _check(config: Config, resources: Sequence[Resource]) -> None:
    batches = Kinds(config).batches(resources)
    found = [(kind, () if kind.is_hardware else kind.scan(batch)) for kind, batch in batches]
    for text in warnings(config, try_out(found, resources).placement):
        print(one_line(f"fastdp: warning: {text}"), file=sys.stderr)
