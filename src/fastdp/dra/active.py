"""Which of a driver's instances writes its slices and specs, and when a new one may register."""

from collections.abc import Callable, Sequence
from http import HTTPStatus

from fastdp.cluster.api import ApiError
from fastdp.dra.resourceapi import GROUP, ResourceApi, kubelet_minor
from fastdp.kubelet.handover.peers import Peer, Status

_BUSY = HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.CONFLICT
_FORBIDDEN = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN


class ActiveInstance:
    """The newest instance that can publish does, since two that differ would undo each other's.

    The kubelet sends its calls to the instance that registered last, so a new one registers only
    once it has published.
    """

    def __init__(
        self, api: ResourceApi, node: str, sync: Callable[[Callable[[], bool]], None]
    ) -> None:
        self._api, self._node, self._sync = api, node, sync
        self.writing = False
        self.unpublished: str | None = "its slices are not published yet"
        self.obstacle: str | None = self.unpublished
        self.failure: str | None = None  # Why the slices are out of date, unless that will pass.
        # Before 1.33 the kubelet knows one instance of a driver, and forgets it when any goes.
        self.exclusive = True
        self.checked = False  # `_check` has passed since the present peers came.
        self._yielded = False

    def publish(self, ours: Callable[[], Status], peers: Callable[[], Sequence[Peer]]) -> None:
        """Syncs the slices, unless that is a peer's job."""

        def may_write() -> bool:
            self._yielded = _must_yield(ours(), peers())
            self.writing = not self._yielded
            return self.writing

        try:
            if (has_peers := bool(peers())) and not self.checked:
                self._check_unless_proven()
            self.checked = has_peers
            if may_write():
                self._sync(may_write)
            if self.writing:
                self.obstacle = self.unpublished = None
            self.failure = None
        except Exception as error:
            # A busy server is as busy for the peer, which would only undo our half-written pool.
            self.writing &= isinstance(error, ApiError) and _is_briefly_busy(error)
            # An outage after the first success is no reason to be unready.
            self.obstacle = self.obstacle and str(error)
            self.unpublished = self.unpublished and str(error)
            is_outage = isinstance(error, ApiError) and (error.may_pass or error.status in _BUSY)
            self.failure = None if is_outage else str(error)
            raise

    def is_out_of_date(self, ours: Status, peers: Sequence[Peer]) -> bool:
        """Whether `publish` would now decide differently."""
        return self._yielded != _must_yield(ours, peers) or self.checked != bool(peers)

    def keeps_specs(self, ours: Status, peers: Sequence[Peer]) -> bool:
        """Specs need no API server, so they are kept even while no instance can publish."""
        others_write = any(peer.status.writing for peer in peers)
        return not _must_yield(ours, peers) and (self.writing or not others_write)

    def _check_unless_proven(self) -> None:
        """An instance that has been publishing must go on, even if its peer's check would fail."""
        try:
            self._check()
        except ApiError:
            if self.unpublished:
                raise

    def _check(self) -> None:
        """Reads the kubelet's version, and makes sure that we may read claims and write slices."""
        node = self._api.api.get(f"/api/v1/nodes/{self._node}")
        # The API server's own version says little: a kubelet may be three releases behind it.
        self.exclusive = 0 < kubelet_minor(node) < 33
        with self._api.version() as version:
            base = f"/apis/{GROUP}/{version}"
            # No such objects exist, so these calls fail. What matters is that none is forbidden.
            for method, path in (
                ("GET", f"{base}/namespaces/default/resourceclaims/none"),
                ("POST", f"{base}/resourceslices"),
                ("PUT", f"{base}/resourceslices/none"),
            ):
                try:
                    if method == "GET":
                        self._api.api.get(path)
                    else:
                        self._api.api.send(method, path, {}, dryRun="All")
                except ApiError as error:
                    if error.may_pass or error.status in _FORBIDDEN:
                        raise


def _is_briefly_busy(error: ApiError) -> bool:
    return error.status in _BUSY and error.retry_after <= 5


def _must_yield(ours: Status, peers: Sequence[Peer]) -> bool:
    """Having devices counts first, then being newer."""
    return any(
        each.offers if each.offers != ours.offers else each.writing and each.started > ours.started
        for _, each in peers
        if not each.leaving
    )
