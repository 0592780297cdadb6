"""Calls to the API server. Every failure is an Error that says what to do about it."""

import contextlib
import math
import re
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from fastdp.kubectl.proxy import Proxy
from fastdp.model import Error

Json = dict[str, Any]
T = TypeVar("T")

PARALLEL = 32  # Calls at once, for the commands that need one for each node.
_PAGE = 2000
_TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
_PATCH = {"Content-Type": "application/strategic-merge-patch+json"}
_ATTEMPTS = 5  # While the server is too busy.
_DENIAL = re.compile(
    r'cannot (\w+) resource "([^"]+)" in API group "([^"]*)"( in the namespace "\S+")?'
)


class Refused(Error):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    resource_version: str = ""
    more: str = msgspec.field(name="continue", default="")


class Object(msgspec.Struct):
    metadata: Metadata


class Row(msgspec.Struct):
    """The columns that `kubectl get -o wide` would print, which cost far less than the object."""

    cells: list[Any]
    object: Object | None = None


class Page(msgspec.Struct, Generic[T]):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    items: list[T] | None = None
    rows: list[Row] | None = None


class _Event(msgspec.Struct):
    type: str
    object: Page[None]


class Client:
    """Thread-safe."""

    def __init__(self, proxy: Proxy, timeout: float) -> None:
        self.proxy, self._skew = proxy, 0.0
        self._http = httpx2.Client(
            base_url="http://localhost",
            transport=httpx2.HTTPTransport(uds=proxy.socket(), verify=False),  # It has no TLS.
            timeout=None if timeout == math.inf else timeout,
        )

    def now(self) -> float:
        """By the server's clock, since this machine's may be wrong."""
        return time.time() + self._skew

    def get(self, path: str, **params: str) -> Json:
        return self._decode(self._call("GET", path, params=params), Json)

    def find(self, path: str) -> Json | None:
        try:
            return self.get(path)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def send(self, method: str, path: str, body: Json | None = None, **params: str) -> None:
        """A patch with a `fieldManager` is a server-side apply."""
        headers = _PATCH if method == "PATCH" else {}
        if "fieldManager" in params:
            headers = {"Content-Type": "application/apply-patch+yaml"}
        self._call(method, path, json=body, params=params, headers=headers)

    def delete(self, path: str, **params: str) -> None:
        try:
            self.send("DELETE", path, None, **params)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def items(self, path: str, **params: str) -> Iterator[Json]:
        for page in self._pages(path, {}, params):
            yield from page.items or ()

    def table(self, path: str, **params: str) -> tuple[list[Row], str]:
        """Also returns the version from which to watch."""
        pages = list(self._pages(path, _TABLE, params))
        return [row for page in pages for row in page.rows or ()], pages[
            0
        ].metadata.resource_version

    def watch(self, path: str, version: str, **params: str) -> Iterator[tuple[Row, bool]]:
        """Each row that changes, and whether it is gone, until the server ends the watch."""
        params |= {"watch": "true", "resourceVersion": version, "timeoutSeconds": "1800"}
        call = self._http.stream("GET", path, params=params, headers=_TABLE, timeout=1860)
        with _failing(), call as response:
            _check(response)
            for line in _lines(response.iter_bytes()):
                if (event := msgspec.json.decode(line, type=_Event)).type == "ERROR":
                    return
                yield from ((row, event.type == "DELETED") for row in event.object.rows or ())

    def _pages(self, path: str, headers: Json, params: dict[str, str]) -> Iterator[Page[Json]]:
        params = {"limit": str(_PAGE), **params}
        while True:
            response = self._call("GET", path, params=params, headers=headers)
            yield (page := self._decode(response, Page[Json]))
            if not page.metadata.more:
                return
            params["continue"] = page.metadata.more

    def _call(self, method: str, path: str, **options: Any) -> httpx2.Response:
        with _failing():
            for _ in range(_ATTEMPTS):
                response = self._http.request(method, path, **options)
                if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                    break
                time.sleep(1)
            _check(response)
            if "/proxy/" not in path and "Date" in response.headers:
                self._skew = (
                    parsedate_to_datetime(response.headers["Date"]).timestamp() - time.time()
                )
        return response

    def _decode(self, response: httpx2.Response, kind: type[T]) -> T:
        with _failing():
            return msgspec.json.decode(response.content, type=kind)


def path_of(kind: str, name: str = "", namespace: str = "", group: str = "") -> str:
    """`group` has its version, as in apps/v1."""
    if name in (".", "..") or namespace in (".", ".."):
        raise Error(f"{name or namespace!r} is not a name")
    parts = *(("namespaces", namespace) if namespace else ()), kind, *filter(None, [name])
    return "/".join(
        [f"/apis/{group}" if group else "/api/v1", *(quote(p, safe=":") for p in parts)]
    )


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise Error(f"no answer from the API server: {error}") from None
    except (msgspec.MsgspecError, RecursionError) as error:
        raise Error(f"cannot read the answer: {error}") from None


def _check(response: httpx2.Response) -> None:
    if response.is_success:
        return
    message = response.read().decode(errors="replace").strip()[:500] or response.reason_phrase
    try:
        message = str(response.json()["message"])
    except (ValueError, LookupError, TypeError):  # kubectl's own errors are plain text.
        message = f"no answer from the API server: {message}"
    if response.status_code == HTTPStatus.UNAUTHORIZED:
        message = "the API server does not accept your credentials"
    elif found := _DENIAL.search(message):
        verb, resource, group, where = found.groups("")
        message = f"you lack the right to {verb} {resource}{group and '.' + group}{where}"
    raise Refused(message, response.status_code)


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """httpx's own would also end a line at the separators that Unicode has."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
