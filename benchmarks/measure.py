"""What the benchmarks time. "Received" is when a reply's bytes arrive, before any decoding."""

import statistics
from time import clock_gettime, perf_counter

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


def empty_rpc(node):
    socket = next(each for each in node.sockets() if "i915" in each.name)
    service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
    channel = rpc.connect(socket)
    call = rpc.method(channel, service, "GetDevicePluginOptions", lambda _: perf_counter())

    def sample():
        start = perf_counter()
        return call(b"") - start

    return sample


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


def mebibytes(process):
    return psutil.Process(process.pid).memory_info().rss / 2**20


def cpu_time(process):
    return clock_gettime(~process.pid << 3 | 2)  # This is how clock_getcpuclockid makes that clock.


def dra_loser(node, driver, card):
    """A function that times one loss of the card, up to the driver's health stream."""
    lists = node.kubelet.wait_for_driver(driver).health()
    next(lists)

    def lose():
        start = perf_counter()
        card.unlink()
        received = next(each for each in lists if any(each.faults.values())).received
        card.touch()
        next(each for each in lists if not any(each.faults.values()))
        return received - start

    return lose


def medians(samples):
    return tuple(map(statistics.median, samples))
