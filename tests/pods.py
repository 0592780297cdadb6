"""The kubelet stand-in with pods, and the two records of them that the real one keeps."""

import base64
import contextlib
import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import podresources_pb2, rpc
from fastdp.testing import Kubelet, Refused

from fakes import PodResources
from harness import until


@dataclass
class Container:
    resource: str
    ids: list
    reply: object
    is_init: bool = False


@dataclass
class Pod:
    name: str
    uid: str
    containers: dict = field(default_factory=dict)
    claims: list = field(default_factory=list)  # Each claim, with its driver and devices.
    is_running: bool = True


class PodKubelet(Kubelet):
    """As on 1.34:

    - Pod resources leave out init containers, and are empty from a start until `settle`.
    - An ended pod is forgotten at the next admission or List, and stays in the checkpoint until
      the next admission or device list.
    """

    def __init__(self, **habits):
        super().__init__(**habits)
        self.pods, self.is_settled, self.keeps_checkpoint = {}, True, True
        self.audits = 0
        self.checkpoint = self.device_plugin_path / "kubelet_internal_checkpoint"
        self._records, self._uids = threading.RLock(), itertools.count()
        self._pod_resources = _PodResources(self)

    def __exit__(self, *failure):
        self._pod_resources.server.stop(None)
        super().__exit__(*failure)

    def restart(self):
        self.is_settled = False
        super().restart()

    def settle(self):
        """Admits the running pods again. Returns those that it kills, for lack of their IDs."""
        killed = [pod.name for pod in self.running() if not self.is_listed(pod)]
        self.is_settled = True
        return killed

    def running(self):
        return [pod for pod in list(self.pods.values()) if pod.is_running]

    def healthy(self, resource):
        with self._changed:
            current = self._current.get(resource)
        return current.healthy if current else []

    def is_listed(self, pod):
        return all(set(c.ids) <= set(self.healthy(c.resource)) for c in pod.containers.values())

    def free(self, resource):
        held = (c for pod in self.running() for c in pod.containers.values())
        taken = {
            each for container in held if container.resource == resource for each in container.ids
        }
        return [each for each in self.healthy(resource) if each not in taken]

    def start_container(self, name):
        """As before each start of a pod's container. Returns its kept reply, or raises Refused."""
        container = list(self.pods[name].containers.values())[-1]
        if (client := self._client(container.resource)).pre_start_required:
            client.pre_start(container.ids)
        return container.reply

    def run(self, name, resource, *ids, count=1, containers=("main",)):
        """Admits a pod, or raises Refused. The container `init` passes its IDs on to the next."""
        until(lambda: self.lists(resource))  # A plugin is ready just before its first list comes.
        free = self.free(resource)
        if len(free) < count or not set(ids) <= set(free):
            raise Refused(f"{resource} has only {free} free")
        ids, pod = list(ids) or self.prefer(resource, count, available=free), self._add(name)
        try:
            for each in containers:
                reply = self._client(resource).allocate(ids)
                with self._records:
                    pod.containers[each] = Container(resource, ids, reply, each == "init")
                self._checkpoint()
        except Refused:
            pod.is_running = False
            raise
        with contextlib.suppress(Refused):  # The pod is admitted, and the kubelet would try again.
            self.start_container(name)
        return pod

    def inherit(self, name, resource, ids, reply, listed):
        """Adds a pod that another plugin served. `listed` has every ID that it had."""
        self._add(name).containers["main"] = Container(resource, ids, reply)
        self._checkpoint({resource: listed})

    def run_claim(self, name, claim, driver="gpu.intel.com"):
        """Prepares the claim for a pod, or raises Refused."""
        instances = self.drivers(driver)
        outcome = instances[-1].prepare(claim)[claim.uid] if instances else None
        if not outcome or outcome.error:
            raise Refused(outcome.error if outcome else f"{driver} is not registered")
        self._add(name).claims.append((claim, driver, outcome.devices))
        return self.pods[name]

    def end(self, name):
        for claim, driver, _ in self.pods[name].claims:
            assert not self.wait_for_driver(driver).unprepare(claim)[claim.uid].error
        self.pods[name].is_running = False

    def forget_ended_pods(self):
        with self._records:
            if self.is_settled:
                self.pods = {pod.name: pod for pod in self.running()}

    def _add(self, name):
        with self._records:
            self.forget_ended_pods()
            self.pods = self.pods | {name: Pod(name, f"uid-{next(self._uids)}")}
            return self.pods[name]

    def _checkpoint(self, others=()):
        with self._records:
            entries = [
                {
                    "PodUID": pod.uid,
                    "ContainerName": name,
                    "ResourceName": each.resource,
                    "DeviceIDs": {"-1": each.ids},
                    "AllocResp": _encode(each.reply),
                }
                for pod in self.pods.values()
                for name, each in pod.containers.items()
            ]
            lists = {resource: self.healthy(resource) for resource in list(self._lists)}
            data = {"PodDeviceEntries": entries or None, "RegisteredDevices": lists | dict(others)}
            if self.keeps_checkpoint and self._running:
                new = self.checkpoint.with_name(".new")
                new.write_text(json.dumps({"Data": data, "Checksum": 0}))
                new.rename(self.checkpoint)


def _encode(reply):
    message = pb.ContainerAllocateResponse(
        envs=reply.env,
        annotations=reply.annotations,
        devices=[vars(node) for node in reply.nodes],
        mounts=[vars(mount) for mount in reply.mounts],
        cdi_devices=[{"name": name} for name in reply.cdi_devices],
    )
    return base64.b64encode(message.SerializeToString()).decode()


class _PodResources(PodResources):
    def __init__(self, kubelet):
        self._kubelet = kubelet
        super().__init__(kubelet)

    def GetAllocatableResources(self, _request, _context):
        self._kubelet.audits += 1
        lists = {
            resource: self._kubelet.healthy(resource) for resource in list(self._kubelet._lists)
        }
        devices = [{"resource_name": name, "device_ids": ids} for name, ids in lists.items() if ids]
        return podresources_pb2.AllocatableResourcesResponse(devices=devices)

    def List(self, _request, _context):
        self._kubelet.forget_ended_pods()
        reply = podresources_pb2.ListPodResourcesResponse()
        for pod in self._kubelet.running() if self._kubelet.is_settled else ():
            listed = reply.pod_resources.add(name=pod.name, namespace="team")
            for name, each in list(pod.containers.items()):
                if not each.is_init:
                    devices = [{"resource_name": each.resource, "device_ids": each.ids}]
                    listed.containers.add(name=name, devices=devices)
            for claim, driver, devices in pod.claims:
                names = [
                    {
                        "driver_name": driver,
                        "device_name": each["device"],
                        "cdi_devices": [{"name": name} for name in each["cdi_devices"]],
                    }
                    for each in devices
                ]
                held = {"claim_name": claim.name, "claim_resources": names}
                listed.containers.add(name="main", dynamic_resources=[held])
        if self._kubelet.is_settled:
            reply.pod_resources.add(name="fastdp", namespace="kube-system")
        return reply


class Rival:
    """Another vendor's plugin, which registers one of our names."""

    def __init__(self, folder, resource, ids=("theirs",)):
        self._folder, self._resource, self._ids = folder, resource, ids
        self._stopped, self._name = threading.Event(), f"rival-{os.urandom(3).hex()}.sock"
        service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
        self._server = grpc.server(ThreadPoolExecutor(16), [rpc.handler(service, self)])
        self._server.add_insecure_port(rpc.target(folder / self._name))
        self._server.start()
        self.register()

    def register(self):
        service = pb.DESCRIPTOR.services_by_name["Registration"]
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=self._name, resource_name=self._resource
        )
        with rpc.connect(self._folder / "kubelet.sock") as channel:
            rpc.method(channel, service, "Register")(request, timeout=20)

    def stop(self):
        self._stopped.set()
        self._server.stop(None).wait()

    def GetDevicePluginOptions(self, _request, _context):
        return pb.DevicePluginOptions()

    def Allocate(self, _request, _context):
        return pb.AllocateResponse(container_responses=[{}])

    def ListAndWatch(self, _request, _context):
        yield pb.ListAndWatchResponse(devices=[{"ID": i, "health": "Healthy"} for i in self._ids])
        self._stopped.wait()
