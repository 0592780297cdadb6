"""What the default daemon costs while nothing happens, beside the others at the same time."""

import sys
import time

import pytest

from judged import PEER, baseline, fastdp, floor, peer
from measure import cpu_time, mebibytes

# What any synchronous grpcio server costs while it does nothing.
BARE_GRPC = """
import concurrent.futures, signal, sys, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
server.add_insecure_port(f"unix:{sys.argv[1]}")
server.start()
signal.pause()
"""


def millicores(processes, window):
    time.sleep(window / 6)  # gRPC's own threads take a few seconds to calm down.
    before = list(map(cpu_time, processes))
    time.sleep(window)
    return [(cpu_time(p) - b) / window * 1000 for p, b in zip(processes, before, strict=True)]


@pytest.mark.timeout(600)
def test_idle(bench, rig):
    others = {"the floor": rig(floor), "baseline": rig(baseline)} | (
        {"peer": rig(peer)} if PEER else {}
    )
    rigs = [ours := rig(fastdp), *others.values()]
    for each in rigs:
        each.start()
        each.allocate()
    bare = ours.node.spawn([sys.executable, "-c", BARE_GRPC, ours.root / "bare.sock"])
    window = 0.1 if bench.quick else 60  # Scans run every 30 s.
    least, used, *theirs = millicores([bare, *(each.process for each in rigs)], window)

    detail = f"{used:.2f} millicores against {least:.2f}"
    bench.judge("idle CPU / a bare grpcio server", used / least, "x", at_most=1.3, detail=detail)
    for (name, other), used in zip(others.items(), theirs, strict=True):
        bench.judge(f"{name}: idle CPU / a bare grpcio server", used / least, "x")
        bench.judge(f"{name}: RSS", mebibytes(other.process), "MiB")
