"""The API server, in plain JSON.

lightkube supplies the configuration, TLS and the rotating token. Its typed client cannot send a
precondition with a delete, and knows each kind in one version only.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import httpx2
from lightkube import KubeConfig
from lightkube.config import client_adapter
from lightkube.core.exceptions import ConfigError

from fastdp.model import Error

Json = dict[str, Any]


class ApiError(Error):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if there was no answer


class Api:
    """Thread-safe. Every failure is an ApiError."""

    def __init__(self, kubeconfig: str | None) -> None:
        try:
            config = (
                KubeConfig.from_file(kubeconfig)
                if kubeconfig
                else KubeConfig.from_service_account()
            )
            params = client_adapter.ConnectionParams(trust_env=False)
            self._client = client_adapter.Client(config.get(), params)  # type: ignore[arg-type]
        except Exception as error:  # a bad file raises all sorts
            why = str(error).partition("\n")[0] or type(error).__name__
            if kubeconfig:
                raise Error(f"--kubeconfig {kubeconfig}: {why}") from None
            raise Error(f"no --kubeconfig, and no service account token ({why})") from None

    def get(self, path: str, **params: str) -> Json:
        return self.send("GET", path, None, **params)

    def send(self, method: str, path: str, body: Json | None = None, **params: str) -> Json:
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        with _translated(f"{method} {path}"):
            response = self._client.request(
                method, path, params=params, json=body, headers={"Content-Type": kind}
            )
            _check(response)
            result: Json = response.json()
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
            _translated(f"WATCH {path}"),
            self._client.stream("GET", path, params=params, timeout=timeout) as response,
        ):
            _check(response)
            for _ in response.iter_lines():
                yield


@contextlib.contextmanager
def _translated(call: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ApiError(f"{call}: {error}", error.status) from None
    except (httpx2.HTTPError, ConfigError, OSError, ValueError) as error:
        raise ApiError(f"{call}: {str(error) or type(error).__name__}") from None


def _check(response: httpx2.Response) -> None:
    if not response.is_success:
        try:
            message = json.loads(response.read())["message"]
        except (ValueError, KeyError, TypeError):
            message = response.reason_phrase
        raise ApiError(f"{response.status_code} {message}", response.status_code)
