# The smallest MIG slice that has 15Gi, which --mig-strategy=dynamic makes for this pod.
# To name a size, select device.attributes['gpu.nvidia.com'].profile == '2g.20gb' instead.
# A slice has a little less memory than its name says: 1g.10gb has 9856Mi.
# For a whole GPU, use the class gpu.nvidia.com.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mig
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
            - cel:
                expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('15Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  resourceClaims:
    - {name: mig, resourceClaimName: mig}
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/nvidia*; trap exit TERM; sleep 1000000 & wait"]
      resources:
        claims: [{name: mig}]
