"""What a pod asks for, as its object and its claims say."""

from collections import Counter
from collections.abc import Iterator

from fastdp.kubectl.client import Client, Json
from fastdp.parsing.quantity import quantity

DRA = "resource.k8s.io"


def devices(pod: Json) -> Counter[str]:
    """By extended resource. Init containers run one at a time, but a sidecar runs beside all."""
    spec, total, peak = pod["spec"], Counter[str](), Counter[str]()
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            total += _limits(container)
        else:
            peak |= total + _limits(container)
    return peak | sum(map(_limits, spec["containers"]), total)


def claims(pod: Json) -> Iterator[tuple[str | None, Json]]:
    """The name of each of its claims, with the pod's entry. None until a template has made it."""
    status = pod.get("status", {})
    made = {each["name"]: each for each in status.get("resourceClaimStatuses", ())}
    for entry in pod["spec"].get("resourceClaims", ()):
        yield (made.get(entry["name"]) or entry).get("resourceClaimName"), entry
    if extended := status.get("extendedResourceClaimStatus"):
        yield extended["resourceClaimName"], {}


def allocated(claim: Json) -> list[Json]:
    results: list[Json] = (
        claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
    )
    return results


def dra_group(client: Client) -> str | None:
    """With its version. None if the cluster has no DRA."""
    group = client.find(f"/apis/{DRA}")
    versions = (each["groupVersion"] for each in group["versions"]) if group else ()
    return next((each for each in versions if "alpha" not in each), None)


def name_of(pod: Json) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _limits(container: Json) -> Counter[str]:
    limits = container.get("resources", {}).get("limits", {}).items()
    extended = [
        (name, text) for name, text in limits if "/" in name and "kubernetes.io/" not in name
    ]
    return +Counter({name: quantity(text) for name, text in extended})
