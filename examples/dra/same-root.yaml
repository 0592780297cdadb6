# Two GPUs below one PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: same-root
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.intel.com
          count: 2
    constraints:
      - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: same-root
spec:
  resourceClaims:
    - {name: same-root, resourceClaimName: same-root}
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/dri; env | grep FASTDP; trap exit TERM; sleep 1000000 & wait"]
      resources:
        claims: [{name: same-root}]
