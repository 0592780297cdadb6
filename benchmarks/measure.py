"""What the benchmarks time. "Received" is when a reply's bytes arrive, before any decoding."""

import time
from time import perf_counter

import psutil

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc

from harness import I915

GPUS = 8


def plug(node, count=GPUS):
    gpus = [node.tree.plug(numa_node=index % 2) for index in range(count)]
    for gpu in gpus:  # what the health poll reads
        (gpu.sysfs / "config").write_bytes(bytes(64))
        (gpu.sysfs / "power").mkdir()
        (gpu.sysfs / "power/runtime_status").write_text("active\n")
    return gpus


def serve(node, *flags, count=GPUS):
    gpus, daemon = plug(node, count), node.start(*flags)
    node.kubelet.wait_for(I915)
    return gpus, daemon


def timed(function, *arguments):
    def sample():
        start = perf_counter()
        function(*arguments)
        return perf_counter() - start

    return sample


def timed_call(socket, method, request):
    service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
    call = rpc.method(rpc.connect(socket), service, method, lambda _: perf_counter())
    encoded = request.SerializeToString()

    def sample():
        start = perf_counter()
        return call(encoded) - start

    return sample


def empty_rpc(node):
    socket = next(each for each in node.sockets() if "i915" in each.name)
    return timed_call(socket, "GetDevicePluginOptions", pb.Empty())


def allocation(socket, device):
    return timed_call(
        socket, "Allocate", pb.AllocateRequest(containers=[pb.DeviceIds(ids=[device])])
    )


def time_to_list(node, action, resource=I915):
    start = perf_counter()
    action()
    return (
        node.kubelet.wait_for(resource, lambda d: d.received > start, timeout=60).received - start
    )


def lose_and_return(node, path, resource=I915):
    latency = time_to_list(node, path.unlink, resource)
    time_to_list(node, path.touch, resource)
    return latency


def restart_kubelet(node, resource=I915):
    node.kubelet.stop()
    time.sleep(0.05)  # a kubelet is away for a while: the plugin is backing off by now
    return time_to_list(node, node.kubelet.start, resource)


def mebibytes(process):
    return psutil.Process(process.pid).memory_info().rss / 2**20


def idle_millicores(processes, quick):
    window = 0.1 if quick else 31  # takes in a safety rescan
    time.sleep(window / 3)  # gRPC's own threads take a few seconds to calm down
    clocks = [~each.pid << 3 | 2 for each in processes]  # as clock_getcpuclockid makes them
    before = list(map(time.clock_gettime, clocks))
    time.sleep(window)
    return [
        (time.clock_gettime(c) - b) / window * 1000 for c, b in zip(clocks, before, strict=True)
    ]
