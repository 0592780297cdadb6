"""Where the API server is, and how fastdp proves itself to it."""

import os
import ssl
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from fastdp.model import Error

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Access(NamedTuple):
    server: str
    tls: ssl.SSLContext
    authorization: Callable[[], str | None]
    """Gives the header of that name."""
    expire: Callable[[], object] = lambda: None
    """Is called when the server has refused that header."""


def find(kubeconfig: str | None) -> Access:
    """Raises Error."""
    try:
        access = _from_file(kubeconfig) if kubeconfig else _of_the_pod()
    except Exception as error:  # A bad file raises all sorts.
        why = str(error).partition("\n")[0] or type(error).__name__
        if kubeconfig:
            raise Error(f"--kubeconfig {kubeconfig}: {why}") from None
        raise Error(f"no --kubeconfig, and no service account token ({why})") from None
    # Python 3.13 demands key identifiers, which many clusters' CAs lack and client-go does without.
    access.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return access


def _of_the_pod() -> Access:
    (token := partial(_bearer, _ACCOUNT / "token"))()
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return Access(server, ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"), token)


def _from_file(path: str) -> Access:
    """lightkube takes 14 MiB, which is why a pod does without it."""
    import httpx2
    from lightkube import KubeConfig
    from lightkube.config import client_adapter

    if not (config := KubeConfig.from_file(path).get()):
        raise Error("it has no current context")
    settings = client_adapter.ConnectionParams(trust_env=False).httpx_params(config)
    server, tls = settings["base_url"], settings["verify"]
    if config.user and config.user.token_file:
        return Access(server, tls, partial(_bearer, Path(config.user.token_file)))

    @cache
    def authorization() -> str | None:
        request = httpx2.Request("GET", server)
        try:
            if auth := client_adapter.user_auth(config.user):
                next(auth.sync_auth_flow(request))  # This may run a credential plugin.
        except Exception as error:
            raise OSError(f"--kubeconfig {path}: {error}") from None
        return request.headers.get("Authorization")

    return Access(server, tls, authorization, authorization.cache_clear)


def _bearer(file: Path) -> str:
    """Reads the file for each request, since the kubelet rotates the token in it."""
    return f"Bearer {file.read_text().strip()}"
