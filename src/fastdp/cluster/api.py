"""The API server, in plain JSON.

lightkube supplies the configuration and TLS. Its typed client cannot send a precondition with a
delete, and knows each kind in one version only.
"""

import contextlib
import json
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import httpx2
from lightkube import KubeConfig
from lightkube.config import client_adapter
from lightkube.core.exceptions import ConfigError

from fastdp.model import Error
from fastdp.runtime.periodic import RetryLater

Json = dict[str, Any]

_MAX_RETRY_AFTER = 300  # Seconds. A server that asks for more must not silence us for good.
# Webhooks and policies choose their own status codes, so only the message identifies them.
_ADMISSION = ('webhook "', "ValidatingAdmissionPolicy '")
# A watch is silent until something changes, so only these tell that the server's host has died.
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)


class ApiError(RetryLater):
    def __init__(
        self, message: str, status: int = 0, retry_after: float = 0, name: str = ""
    ) -> None:
        super().__init__(message, retry_after)
        self.name = name  # The object that the server's answer is about, if it names one.
        self.status = status  # 0 if there was no answer.

    @property
    def may_pass(self) -> bool:
        """Whether the server is down, restarting or busy, rather than saying no."""
        return self.status in (0, 429) or self.status >= 500

    @property
    def is_refusal(self) -> bool:
        """Whether admission control or a lack of rights stopped this request, and not all."""
        return self.status == 403 or any(words in str(self) for words in _ADMISSION)


class Api:
    """Thread-safe. Every failure is an ApiError. After a Retry-After, all callers wait it out."""

    def __init__(self, kubeconfig: str | None) -> None:
        self._quiet_until = 0.0
        try:
            self._client = _connect(
                KubeConfig.from_file(kubeconfig)
                if kubeconfig
                else KubeConfig.from_service_account()
            )
        except Exception as error:  # A bad file raises all sorts.
            why = str(error).partition("\n")[0] or type(error).__name__
            if kubeconfig:
                raise Error(f"--kubeconfig {kubeconfig}: {why}") from None
            raise Error(f"no --kubeconfig, and no service account token ({why})") from None

    def get_within(self, path: str, seconds: float) -> Json:
        return self._request("GET", path, timeout=seconds)

    def get(self, path: str, **params: str) -> Json:
        return self.send("GET", path, None, **params)

    def send(self, method: str, path: str, body: Json | None = None, **params: str) -> Json:
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        return self._request(method, path, params=params, json=body, headers={"Content-Type": kind})

    def _request(self, method: str, path: str, **options: Any) -> Json:
        with self._calling(f"{method} {path}"):
            response = self._client.request(method, path, **options)
            self._check(response)
            result: Json = response.json(object_hook=_without_nulls)
            if not isinstance(result, dict) or "kind" not in result:
                raise ApiError("the reply is not from an API server")
            return result

    def watch(self, path: str, **params: str) -> Iterator[None]:
        """Yields at once, then at each change, for up to 5 minutes. Look then, and miss nothing."""
        # A watch from no version says nothing of what was deleted just before it began.
        since = self.get(path, **params)["metadata"]["resourceVersion"]
        yield
        params |= {"watch": "true", "timeoutSeconds": "300", "resourceVersion": since}
        timeout = httpx2.Timeout(10, read=330)
        with (
            self._calling(f"WATCH {path}"),
            self._client.stream("GET", path, params=params, timeout=timeout) as response,
        ):
            self._check(response)
            for _ in response.iter_lines():
                yield

    @contextlib.contextmanager
    def _calling(self, call: str) -> Iterator[None]:
        try:
            if (wait := self._quiet_until - monotonic()) > 0:
                raise ApiError("429 the server asked us to wait", 429, wait)
            yield
        except ApiError as error:
            raise ApiError(
                f"{call}: {error}", error.status, error.retry_after, error.name
            ) from None
        except (httpx2.HTTPError, ConfigError, OSError, ValueError) as error:
            raise ApiError(f"{call}: {str(error) or type(error).__name__}") from None

    def _check(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        message, name = response.reason_phrase, ""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            status = json.loads(response.read())
            message = status["message"]
            name = status["details"]["name"]
        asked = response.headers.get("Retry-After", "")  # Kubernetes gives it in seconds.
        wait = min(int(asked), _MAX_RETRY_AFTER) if asked.isdecimal() else 0
        self._quiet_until = max(self._quiet_until, monotonic() + wait)
        raise ApiError(f"{response.status_code} {message}", response.status_code, wait, name)


def _connect(kubeconfig: KubeConfig) -> httpx2.Client:
    if not (config := kubeconfig.get()):
        raise Error("it has no current context")
    settings = client_adapter.ConnectionParams(trust_env=False).httpx_params(config)
    # Python 3.13 demands key identifiers, which many clusters' CAs lack and client-go does without.
    settings["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
    settings["transport"] = httpx2.HTTPTransport(settings.pop("verify"), socket_options=_KEEPALIVE)
    if config.user and config.user.token_file:
        settings["auth"] = _token_from(Path(config.user.token_file))
    return httpx2.Client(**settings)


def _token_from(file: Path) -> Callable[[httpx2.Request], httpx2.Request]:
    """Reads the file for each request, since the kubelet rotates the token in it."""

    def authorize(request: httpx2.Request) -> httpx2.Request:
        request.headers["Authorization"] = f"Bearer {file.read_text().strip()}"
        return request

    return authorize


def _without_nulls(fields: Json) -> Json:
    """Go writes an empty list or map as null, or leaves it out. Callers see only the second."""
    return {key: value for key, value in fields.items() if value is not None}
