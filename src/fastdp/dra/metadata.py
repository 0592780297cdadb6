"""The file from which KubeVirt learns which PCI device a request has (KEP-5304)."""

import json
from collections.abc import Sequence

from fastdp.allocations.claims import Allotment, Claim
from fastdp.dra.describe import Style, describe
from fastdp.inventory.kind import Item

_FOLDER = "/var/run/kubernetes.io/dra-device-attributes"


def container_path(claim: Claim, request: str, driver: str) -> str:
    """A claim from a template has a generated name, so the pod's own name for it stands in."""
    template = claim.pod_claim_name
    folder = f"resourceclaimtemplates/{template}" if template else f"resourceclaims/{claim.name}"
    return f"{_FOLDER}/{folder}/{request}/{driver}-metadata.json"


def text(claim: Claim, devices: Sequence[tuple[Allotment, Item]], driver: str) -> str:
    """Takes the devices of one request."""
    style = Style(driver, shareable=False)
    listed = [
        {
            "driver": driver,
            "pool": each.pool,
            "name": each.device,
            "attributes": describe(each.device, item, (), style)["attributes"],
        }
        for each, item in devices
    ]
    record = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
        **({"podClaimName": claim.pod_claim_name} if claim.pod_claim_name else {}),
        "requests": [{"name": devices[0][0].request, "devices": listed}],
    }
    return json.dumps(record) + "\n"
