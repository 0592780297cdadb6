"""`fastdp pause` and `fastdp resume`."""

from fastdp.model import Error
from fastdp.observe.control import call_daemons

_OUTCOMES = {  # What to say when it is done, and when there was nothing to do.
    "pause": (
        "let go of NVIDIA's driver: its GPUs take no new pods until `fastdp resume`",
        "no daemon here has NVIDIA's driver open",
    ),
    "resume": ("resumed: NVIDIA's GPUs return once they pass their checks", "nothing is paused"),
}


def run(state_dir: str, verb: str) -> None:
    if not (answers := list(call_daemons(state_dir, verb))):
        raise Error(f"no running daemon answers in --state-dir {state_dir}")
    done, needless = _OUTCOMES[verb]
    if errors := [each["error"] for each in answers if "error" in each]:
        raise Error(errors[0])
    if not any(each["done"] for each in answers):
        raise Error(needless)
    print(done)
