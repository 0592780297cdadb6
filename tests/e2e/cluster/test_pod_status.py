"""A GPU's health, as the pod that holds it shows it."""


def test_a_pods_status_follows_its_gpu(cluster):
    gpu = cluster.tree.plug()
    cluster.deploy(cluster.manifest(), "--health-period=200ms", "--health-hold-down=1s")
    cluster.wait_for(1, capacity=1)
    cluster.run_pod("pod")

    def wait_for(health):
        def shown():
            (container,) = cluster.pod("pod")["containerStatuses"]
            return [
                r for s in container.get("allocatedResourcesStatus", []) for r in s["resources"]
            ]

        cluster.until(lambda: shown() == [{"resourceID": "card0-0", "health": health}])

    wait_for("Healthy")
    (gpu.sysfs / "config").write_bytes(b"\xff" * 64)
    wait_for("Unhealthy")
    (gpu.sysfs / "config").write_bytes(bytes(64))
    wait_for("Healthy")

    cluster.in_plugin("fastdp", "cordon", "card0", "--reason", "a noisy fan")
    cluster.rollout("restart")
    cluster.until(lambda: "cordoned: a noisy fan" in cluster.plugin_log())
    wait_for("Healthy")  # A cordon is no fault, so the holder's own ID stays as it is.
    assert cluster.undisturbed("pod")
    cluster.kubectl("delete", "pod", "pod")
    cluster.wait_for(0, capacity=1)
