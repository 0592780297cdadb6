"""TLS for the API server's stand-in, and the service account with which a pod reaches it."""

import ssl
import subprocess

_MOUNT = """
mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@"
"""


def make_certificates(folder):
    """A CA with no key identifiers, and a server certificate for 127.0.0.1."""
    folder.mkdir()
    bare = "subjectKeyIdentifier=none\nauthorityKeyIdentifier=none\n"
    for name, extensions, signer in (
        ("ca", "basicConstraints=critical,CA:true", "-signkey ca.key"),
        ("server", "subjectAltName=IP:127.0.0.1", "-CA ca.crt -CAkey ca.key -CAcreateserial"),
    ):
        (folder / "extensions").write_text(bare + extensions)
        for command in (
            f"req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
            f"-keyout {name}.key -out request",
            f"x509 -req -in request -extfile extensions {signer} -out {name}.crt",
        ):
            subprocess.run(
                ["openssl", *command.split()], cwd=folder, check=True, capture_output=True
            )
    return folder


def serving(folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.crt", folder / "server.key")
    return context


def in_a_pod(api, folder):
    """What to put before a command, so that it finds the server as a pod does."""
    api.use_tls(serving(make_certificates(folder)), folder / "ca.crt")
    (folder / "token").symlink_to(api.token_file)
    (folder / "namespace").write_text("kube-system")
    host, port = api.url.removeprefix("http://").split(":")
    server = f"KUBERNETES_SERVICE_HOST={host}", f"KUBERNETES_SERVICE_PORT={port}"
    return ["unshare", "-Urm", "sh", "-c", _MOUNT, folder, "env", *server, "NODE_NAME=n1"]
