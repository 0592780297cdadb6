"""The API server, in plain JSON.

A typed client would know each kind in one version only, and take far more memory.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from http.client import HTTPException, HTTPResponse
from time import monotonic
from typing import Any
from urllib.parse import quote, urlencode

from fastdp.cluster import access
from fastdp.cluster.connections import TIMEOUT, Connections
from fastdp.runtime.periodic import RetryLater

Json = dict[str, Any]

_MAX_RETRY_AFTER = 300  # Seconds. A server that asks for more must not silence us for good.
# Webhooks and policies choose their own status codes, so only the message identifies them.
_ADMISSION = ('webhook "', "ValidatingAdmissionPolicy '")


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
        self._connections, self._quiet_until = Connections(access.find(kubeconfig)), 0.0

    def get_within(self, path: str, seconds: float) -> Json:
        return self._request("GET", path, None, {}, seconds)

    def get(self, path: str, **params: str) -> Json:
        return self.send("GET", path, None, **params)

    def send(self, method: str, path: str, body: Json | None = None, **params: str) -> Json:
        return self._request(method, path, body, params, TIMEOUT)

    def watch(self, path: str, **params: str) -> Iterator[None]:
        """Yields at once, then at each change, for up to 5 minutes. Look then, and miss nothing."""
        # A watch from no version says nothing of what was deleted just before it began.
        since = self.get(path, **params)["metadata"]["resourceVersion"]
        yield
        params |= {"watch": "true", "timeoutSeconds": "300", "resourceVersion": since}
        with self._naming(f"WATCH {path}"), self._call("GET", path, None, params, 330) as response:
            for _ in response:
                yield

    def _request(
        self, method: str, path: str, body: Json | None, params: Mapping[str, str], timeout: float
    ) -> Json:
        with self._naming(f"{method} {path}"):
            with self._call(method, path, body, params, timeout) as response:
                result: Json = json.load(response, object_hook=_without_nulls)
            if not isinstance(result, dict) or "kind" not in result:
                raise ApiError("the reply is not from an API server")
            return result

    @contextlib.contextmanager
    def _call(
        self, method: str, path: str, body: Json | None, params: Mapping[str, str], timeout: float
    ) -> Iterator[HTTPResponse]:
        if (wait := self._quiet_until - monotonic()) > 0:
            raise ApiError("429 the server asked us to wait", 429, wait)
        target = f"{quote(path, safe='/:%')}?{urlencode(params)}".removesuffix("?")
        # A PATCH is read as YAML, which has no escapes for the halves of an emoji.
        content = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        with self._connections.call(method, target, content, kind, timeout) as response:
            if not (refusal := self._refusal(response)):
                yield response
        if refusal:
            raise refusal

    @contextlib.contextmanager
    def _naming(self, call: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise ApiError(
                f"{call}: {error}", error.status, error.retry_after, error.name
            ) from None
        except (HTTPException, OSError, ValueError) as error:
            raise ApiError(f"{call}: {str(error) or type(error).__name__}") from None

    def _refusal(self, response: HTTPResponse) -> ApiError | None:
        if 200 <= response.status < 300:
            return None
        message, name = response.reason, ""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            status = json.load(response)
            message = status["message"]
            name = status["details"]["name"]
        asked = response.getheader("Retry-After", "")  # Kubernetes gives it in seconds.
        wait = min(int(asked), _MAX_RETRY_AFTER) if asked.isdecimal() else 0
        self._quiet_until = max(self._quiet_until, monotonic() + wait)
        return ApiError(f"{response.status} {message}", response.status, wait, name)


def _without_nulls(fields: Json) -> Json:
    """Go writes an empty list or map as null, or leaves it out. Callers see only the second."""
    return {key: value for key, value in fields.items() if value is not None}
