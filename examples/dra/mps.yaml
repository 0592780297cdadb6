# A whole GPU that this claim's containers share through MPS, with the config of NVIDIA's DRA driver.
# It needs no flag, but the chart's mps.enabled=true. The claim gets a control daemon of its own.
# On a claim for a share, this config needs --enforce mps, and can only lower the share's limits.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mps
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: GpuConfig
            sharing:
              strategy: MPS
              # The limits of each process. There are two more keys:
              # defaultPerDevicePinnedMemoryLimit takes UUIDs, or indexes into the claim's GPUs.
              # multiUser needs a whole GPU, and a driver that has it.
              mpsConfig: {defaultActiveThreadPercentage: 50, defaultPinnedDeviceMemoryLimit: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: mps
spec:
  resourceClaims:
    - {name: mps, resourceClaimName: mps}
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "env | grep CUDA_MPS; trap exit TERM; sleep 1000000 & wait"]
      resources:
        claims: [{name: mps}]
