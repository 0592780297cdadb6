"""Runs the real daemon in a process of its own. Shared by the tests and the benchmarks."""

import contextlib
import copy
import fcntl
import functools
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import cdi_rules

I915 = "gpu.intel.com/i915"
REPO = Path(__file__).parent.parent
RELEASE = "3af85e1"  # 0.2.0
FASTDP = [sys.executable, "-m", "fastdp"]


def until(condition, timeout=20, period=0.005):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s"
        time.sleep(period)
    return result


def healthy(*ids):
    return lambda devices: sorted(devices.healthy) == sorted(ids)


def listed(health):
    return lambda devices: devices.health == health


def mutations(value):
    """Each way to lose one field, or to give one another type or an absurd value."""
    yield from (None, [], {}, "", "\ud800", -1, 10**30, float("nan"), [[]])
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        del (without := copy.copy(value))[key]
        yield without
        for inner in mutations(value[key]):
            (changed := copy.copy(value))[key] = inner
            yield changed


def run(*arguments, **options):
    command = [*FASTDP, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


@functools.cache
def released():
    """The command that runs the last release, which is built from the git history on first use."""
    built = REPO / "build" / f"fastdp-{RELEASE}-{sys.implementation.cache_tag}"
    built.parent.mkdir(exist_ok=True)
    with open(f"{built}.lock", "w") as lock:  # Tests run in parallel, and only one may build it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            _build_release(built)
    return ["env", f"PYTHONPATH={built}", *FASTDP]


def _build_release(built):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPO, capture_output=True)
    if archive.returncode:
        pytest.skip("the last release is not in this checkout's history")
    source = built.with_name(f"{built.name}.source")
    shutil.rmtree(source, ignore_errors=True)
    source.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target=made", "."]
    subprocess.run(install, cwd=source, check=True)
    (source / "made").rename(built)
    shutil.rmtree(source)


@contextlib.contextmanager
def locked(claims):
    """Every release holds this lock on its folder of claims while it writes there."""
    folder = os.open(claims, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def refusal(*arguments):
    """The one line with which fastdp refuses to start."""
    result = run(*arguments)
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line


class Process:
    """A child whose log can be waited on."""

    def __init__(self, command, **options):
        self.popen = subprocess.Popen(
            [str(word) for word in command], stderr=subprocess.PIPE, text=True, **options
        )
        self.pid = self.popen.pid
        self.log, self.reading = "", threading.Event()
        self.reading.set()  # While it is clear, nobody reads the pipe.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stderr as lines:
            for line in lines:
                self.log += line
                self.reading.wait()

    def wait_for_log(self, text, count=1):
        until(lambda: self.log.count(text) >= count)

    def wait(self):
        status = self.popen.wait(20)
        self.reading.set()
        self._reader.join(20)
        return status

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.wait()

    def open_files(self):
        """What its descriptors point to."""
        found = []
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.append(os.readlink(descriptor))
        return found

    def freeze(self):
        """Stops it, so that events pile up until `thaw`."""
        self.popen.send_signal(signal.SIGSTOP)
        # This returns once every thread has stopped.
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.popen.send_signal(signal.SIGCONT)


class Node:
    """A fake tree, a kubelet stand-in, and the daemons started against them."""

    def __init__(self, tree, kubelet):
        self.tree, self.kubelet = tree, kubelet
        self.command, self.processes = FASTDP, []

    def flags(self):
        return [
            *("--prefix", self.tree.root),
            *("--device-plugin-path", self.kubelet.device_plugin_path),
            *("--kubelet-dir", self.kubelet.root),
            *("--state-dir", self.tree.root / "state"),
            *("--cdi-dir", self.tree.root / "cdi"),
        ]

    def spawn(self, command, **options):
        self.processes.append(Process(command, **options))
        return self.processes[-1]

    def start(self, *arguments, under=(), **options):
        return self.spawn([*under, *self.command, *self.flags(), *arguments], **options)

    def listing(self, *arguments):
        """`fastdp list --json`, by name."""
        result = run("list", "--json", *self.flags(), *arguments)
        assert result.returncode == 0, result.stderr
        return {device["name"]: device for device in json.loads(result.stdout)["devices"]}

    def configure(self, text):
        """Replaces the config file in one step, and returns its path."""
        path = self.tree.root / "config.yaml"
        path.with_name("new").write_text(textwrap.dedent(text))
        return path.with_name("new").rename(path)

    def touch(self, *paths):
        """Makes files of the host, such as /dev/ttyUSB0, in the tree."""
        for path in paths:
            file = self.tree.root / path.lstrip("/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        return file

    def damage(self, record):
        """Replaces the file, since the daemon sees an edit in place only at its next rescan."""
        with locked(record.parent):
            record.with_name("new").write_text("{")
            record.with_name("new").rename(record)

    def give_vram(self, gpu, size):
        """As the out-of-tree i915 shows it. The upstream driver has no such file."""
        (gpu.sysfs / "drm" / gpu.name / "lmem_total_bytes").write_text(f"{size}\n")

    def driver_of(self, daemon, name="gpu.intel.com"):
        """Waits until the kubelet calls this daemon, which may have registered more than once."""

        def newest():
            drivers = self.kubelet.drivers(name)
            return drivers and drivers[-1].endpoint.name in daemon.log and drivers[-1]

        return until(newest)

    def sockets(self):
        folders = os.walk(self.kubelet.root)  # Unlike rglob, it lets a folder go meanwhile.
        found = (Path(at, name) for at, _, names in folders for name in names if "fastdp-" in name)
        return sorted(path for path in found if path.is_socket())

    def close(self):
        for process in self.processes:
            process.stop(signal.SIGKILL)
            print(*process.log.splitlines()[-60:], sep="\n")
        assert not any("Traceback" in process.log for process in self.processes)
        for spec in self.tree.root.glob("cdi/*.json") if self.tree else ():
            cdi_rules.check(spec)


_FETCH_INSIDE = """
import fcntl, http.client, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # ip link set lo up
connection = http.client.HTTPConnection("127.0.0.1", sys.argv[1])
connection.request("GET", sys.argv[2])
print(connection.getresponse().read().decode())
"""


class Uevents:
    """A private network namespace, which real uevents don't enter and ours don't leave."""

    def __init__(self, node):
        self._tree = node.tree
        command = ["unshare", "-Urn", sys.executable, REPO / "tests/relay.py"]
        self._relay = node.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE).popen
        self.available = self._relay.stdout.readline() == "ready\n"
        self.inside = ["nsenter", "--preserve-credentials", "-U", "-n", "-t", self._relay.pid]

    def send(self, action, sysfs, subsystem, *fields, sender="kernel"):
        """Returns `time.perf_counter()` as of just before the send."""
        devpath = f"/{sysfs.relative_to(self._tree.root / 'sys')}"
        strings = f"{action}@{devpath}", f"DEVPATH={devpath}", f"SUBSYSTEM={subsystem}", *fields
        print(sender, *strings, file=self._relay.stdin, flush=True)
        return float(self._relay.stdout.readline())

    def fetch(self, port, route):
        """The text that a daemon in the namespace serves."""
        command = [*map(str, self.inside), sys.executable, "-c", _FETCH_INSIDE, str(port), route]
        return subprocess.check_output(command, text=True)

    def about_card(self, action, gpu, *fields, **options):
        return self.send(action, gpu.sysfs / "drm" / gpu.name, "drm", *fields, **options)


def free_port():
    """It is left in TIME_WAIT, so for a minute the kernel picks it for no other test."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def fetch(port, route, method="GET", host="127.0.0.1"):
    """The status and text, or (None, "") while nothing listens."""
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=20)) as connection:
        try:
            connection.request(method, route)
        except ConnectionRefusedError:
            return None, ""
        response = connection.getresponse()
        return response.status, response.read().decode()


class Queried:
    """A daemon with its query server on."""

    def __init__(self, node, *flags, **options):
        self.port = free_port()
        self.daemon = node.start("--query-port", self.port, *flags, **options)
        until(lambda: fetch(self.port, "/readyz")[0] == 200)

    def get(self, route):
        status, text = fetch(self.port, route)
        assert status == 200, text
        return text

    def json(self, name):
        return json.loads(self.get(f"/{name}"))[name]

    def metric(self, name, **labels):
        """The values of the series that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        named = (each for each in samples if each.name == f"fastdp_{name}")
        return [each.value for each in named if labels.items() <= each.labels.items()]
