"""`fastdp clear`."""

import contextlib

from fastdp.health.clearing import Cleared
from fastdp.model import Error
from fastdp.observe.control import call_daemons
from fastdp.parsing import values
from fastdp.runtime.text import one_line


def clear(state_dir: str, device: str) -> None:
    name = device.strip()
    with contextlib.suppress(Error):
        name = values.address(name)
    answers = list(call_daemons(state_dir, "clear", name))
    if not answers:
        raise Error(f"no running daemon answers in --state-dir {state_dir}")
    results = dict.fromkeys(Cleared(*each) for answer in answers for each in answer)
    if not results:
        raise Error(f"the daemon has no device {device!r}; see `fastdp list`")
    if not any(each.ended for each in results):
        why = next((f", but is unhealthy: {r.remaining}" for r in results if r.remaining), "")
        raise Error(f"{next(iter(results)).device} has no lasting fault to clear{why}")
    for found, ended, remaining in results:
        if ended:
            print(one_line(f"cleared {found}: {ended}"))
        if remaining:
            print(one_line(f"{found} stays out of service: {remaining}"))
