# Any one GPU, all of it.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: whole
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.intel.com
---
apiVersion: v1
kind: Pod
metadata:
  name: whole
spec:
  resourceClaims:
    - {name: whole, resourceClaimName: whole}
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/dri; env | grep FASTDP; trap exit TERM; sleep 1000000 & wait"]
      resources:
        claims: [{name: whole}]
