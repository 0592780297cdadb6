# 30% of a GPU and 3Gi of its memory. Needs --share-mode.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: fraction
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.intel.com
          capacity:
            requests: {millicores: "300", memory: 3Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: fraction
spec:
  resourceClaims:
    - {name: fraction, resourceClaimName: fraction}
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/dri; env | grep FASTDP; trap exit TERM; sleep 1000000 & wait"]
      resources:
        claims: [{name: fraction}]
