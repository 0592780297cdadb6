"""The least that a Python plugin can do with fastdp's libraries. No target below this is in reach.

    floor.py TREE DEVICE-PLUGIN-PATH SHARES

It has fastdp's shortcuts through grpcio, and none of its logic: no scan, gate, snapshot or log.
"""

import gc
import glob
import os
import re
import socket
import sys
import threading
import time

from fastdp.cli import _UNUSED
from fastdp.runtime.imports import postponed

with postponed(*_UNUSED):
    import absl.logging  # noqa: F401 (it counts for memory)

    from fastdp._devscan import ffi, lib
    from fastdp.api import deviceplugin_pb2 as pb
    from fastdp.api import rpc
    from fastdp.api.shortcuts import Receiver, Sender
    from fastdp.runtime.calls import Pool

TREE, KUBELET, SHARES = sys.argv[1], sys.argv[2], int(sys.argv[3])
DRI = f"{TREE}/dev/dri"
SERVICES = pb.DESCRIPTOR.services_by_name


def encode(card, health):
    topology = pb.TopologyInfo(nodes=[pb.NUMANode(ID=card % 2)])
    ids = (f"card{card}-{share}" for share in range(SHARES))
    devices = [pb.Device(ID=each, health=health, topology=topology) for each in ids]
    return pb.ListAndWatchResponse(devices=devices).SerializeToString()


def reply():
    nodes = [f"{DRI}/{name}" for name in ("card0", "renderD128")]
    container = {
        "devices": [{"host_path": n, "container_path": n, "permissions": "rw"} for n in nodes],
        "mounts": [{"host_path": n, "container_path": n, "read_only": True} for n in nodes],
        "envs": {"RENDER_NODES": nodes[1], "RENDER_NODES_GPU_INTEL_COM_I915": nodes[1]},
    }
    return pb.AllocateResponse(container_responses=[container]).SerializeToString()


def poll_health():
    """Reads the files that fastdp's health poll reads, and nothing comes of it."""
    devices = list(map(os.path.realpath, glob.glob(f"{TREE}/sys/class/drm/card?/device")))
    files = [f"{each}/{name}" for each in devices for name in ("config", "power/runtime_status")]
    while not time.sleep(5):
        for each in devices:
            os.access(f"{each}/survivability_mode", os.F_OK)
        for file in files:
            os.read(descriptor := os.open(file, os.O_RDONLY), 6)
            os.close(descriptor)


def stay_registered():
    """Like fastdp, it makes its channel beforehand, and puts its socket back with a link."""
    request = pb.RegisterRequest(version="v1beta1", endpoint="floor.sock", resource_name="a.b/c")
    waiter, event = lib.devscan_create(), ffi.new("struct devscan_event *")
    lib.devscan_watch(waiter, KUBELET.encode(), lib.DEVSCAN_ENTRIES)
    path, is_first = f"{KUBELET}/kubelet.sock", True
    while True:
        with rpc.connect(path) as channel:
            register = rpc.method(channel, SERVICES["Registration"], "Register")
            while not is_first and lib.devscan_wait(waiter, -1, event):
                if (event.kind, ffi.string(event.name)) == (lib.DEVSCAN_CREATED, b"kubelet.sock"):
                    break
            os.link(f"{TREE}/floor.sock", f"{KUBELET}/floor.sock")
            while socket.socket(socket.AF_UNIX).connect_ex(path):  # It appears before it listens.
                pass
            register(request)
            is_first = False
            time.sleep(0.005)  # Closing the channel would delay the first list.


class Plugin:
    def __init__(self):
        names = [re.fullmatch(r"(card|renderD)(\d+)", name) for name in os.listdir(DRI)]
        self.cards = {name[0].encode(): int(name[2]) % 128 for name in names if name}
        cards = sorted(set(self.cards.values()))
        self.healthy = [encode(card, "Healthy") for card in cards]
        self.unhealthy = [encode(card, "Unhealthy") for card in cards]
        self.parts, self.reply = self.healthy[:], reply()
        self.sent, self.is_sending, self.lock = b"".join(self.parts), False, threading.Lock()

    def GetDevicePluginOptions(self, *_):
        return b""

    def Allocate(self, *_):
        return self.reply

    def ListAndWatch(self, _request, context):
        self.sender = Sender(context, lambda: self.send(has_sent=True))
        context.add_callback((ended := threading.Event()).set)
        yield self.sent
        ended.wait()

    def send(self, has_sent=False):
        with self.lock:
            if has_sent or not self.is_sending:
                listing, earlier = b"".join(self.parts), self.sent
                self.sent, self.is_sending = listing, listing != earlier
                if self.is_sending:
                    self.sender.send(listing)

    def watch(self, waiter):
        event, names = ffi.new("struct devscan_event *"), ffi.new("char[]", 1024)
        while lib.devscan_wait(waiter, -1, event):
            card, is_lost = self.cards[ffi.string(event.name)], event.kind == lib.DEVSCAN_DELETED
            self.parts[card] = (self.unhealthy if is_lost else self.healthy)[card]
            self.send()
            if size := lib.devscan_deletions(waiter, event.watch, 0, names, len(names)):
                for card in map(self.cards.get, ffi.string(names, size - 1).split(b"/")):
                    self.parts[card] = self.unhealthy[card]
                self.send()


gc.disable()
plugin, pool, waiter = Plugin(), Pool(8, "grpc"), lib.devscan_create()
lib.devscan_watch(waiter, DRI.encode(), lib.DEVSCAN_ENTRIES)
server = rpc.server(Receiver(pool, pool.post), [rpc.handler(SERVICES["DevicePlugin"], plugin)])
server.add_insecure_port(rpc.target(f"{TREE}/floor.sock"))
server.start()
threading.Thread(target=stay_registered, daemon=True).start()
threading.Thread(target=poll_health, daemon=True).start()
plugin.watch(waiter)
