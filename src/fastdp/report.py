"""What a daemon writes on its Node, and what `kubectl fastdp` may ask of it there.

The two can be releases apart, so add only optional fields. A report changes only when a state does:
it has no reading and no duration, which would have to be written again and again.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

ANNOTATION = "report.fastdp/v1"
REQUEST = "request.fastdp/v1-"  # A random word follows, so that two people can ask at once.
CORDON, DRAIN = "cordon.fastdp/", "drain.fastdp/"
POD_LABEL = "fastdp/node-report"
MAX_BYTES = 64 << 10  # A quarter of what all of a Node's annotations may have.

Time = Annotated[int, Meta(ge=0, le=1 << 37)]  # Unix time.
Amount = Annotated[float, Meta(ge=0, le=1 << 60)]


class _Record(Struct, omit_defaults=True, rename="camel", frozen=True):
    pass


class Fault(_Record, frozen=True):
    check: str
    reason: str
    since: Time = 0
    cure: str = ""


class Holder(_Record, frozen=True):
    pod: str  # NAMESPACE/NAME, once the kubelet has named it.
    share: Amount = 1
    idle_since: Time = 0


class Healing(_Record, frozen=True):
    state: str
    note: str = ""
    history: tuple[tuple[Time, str], ...] = ()


class Device(_Record, frozen=True):
    name: str  # Empty for a GPU that was expected, and never seen.
    resource: str = ""
    address: str = ""
    alias: str = ""  # Another name for it, if it has no address. It fits in an annotation's key.
    driver: str = ""  # The DRA driver that serves it.
    dra_name: str = ""  # As a claim has it, if that is not the alias.
    parent: str = ""  # The address of the GPU that it is a part of.
    is_divisible: bool = False  # A claim may take a part of it.
    model: str = ""
    memory: Amount = 0
    shares: Amount = 1
    used: Amount | None = 0  # Of its shares. None if that is unknown.
    holders: tuple[Holder, ...] = ()
    faults: tuple[Fault, ...] = ()
    last_faults: dict[str, Time] = {}  # When each check last began to fail.
    withheld: str = ""
    unserved: str = ""  # Why no pod is offered it.
    missing: bool = False
    cordons: tuple[str, ...] = ()  # The names in its own cordon and drain annotations.
    waits: dict[str, bool] | None = None
    """If it is being drained: why each pod stays, and whether only a person can change that."""
    healing: Healing | None = None


class Request(_Record, frozen=True):
    to: str  # Only this instance obeys, and only once. So none is obeyed again after a restart.
    verb: str
    device: str = ""


class Answer(_Record, frozen=True):
    result: Any = None
    error: str = ""


class Report(_Record, frozen=True):
    time: Time = 0
    instance: str = ""
    version: str = ""
    pod: str = ""  # NAMESPACE/NAME of the daemon's own.
    port: int = 0  # Of its query server, if that listens on the pod's address.
    features: tuple[str, ...] = ()  # Out of telemetry, usage, evict, repair and dry-run.
    devices: tuple[Device, ...] = ()
    divided: tuple[Device, ...] = ()  # GPUs of which only parts are offered, for commands to name.
    omitted: int = 0  # Devices for which there was no room.
    notices: tuple[str, ...] = ()
    answers: dict[str, Answer] = {}  # By the annotation of each request.
