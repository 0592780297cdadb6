# One Arc A770.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: by-model
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.intel.com
          selectors:
            - cel: {expression: 'device.attributes["gpu.intel.com"].model == "A770"'}
---
apiVersion: v1
kind: Pod
metadata:
  name: by-model
spec:
  resourceClaims:
    - {name: by-model, resourceClaimName: by-model}
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/dri; env | grep FASTDP; trap exit TERM; sleep 1000000 & wait"]
      resources:
        claims: [{name: by-model}]
