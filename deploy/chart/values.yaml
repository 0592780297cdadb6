# With these values, the chart renders deploy/daemonset.yaml. Each opt-in feature adds only the
# mounts, capabilities and RBAC that it needs.

# No image is published: build one and name it here.
image:
  repository: localhost/fastdp
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More flags, such as --shared-dev-num=4. See docs/flags.md.
args: []

# The config file, as text: --set-file config=FILE. Edits apply without a restart.
config: ""
# Files to put beside it, such as dummy lists, by name.
configFiles: {}

registration: kubelet # or watcher
devicePluginPath: /var/lib/kubelet/device-plugins
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/fastdp
probePort: 8081

cdi:
  enabled: false
  renderGroup: false
  dir: /var/run/cdi

query:
  # Metrics and `fastdp status`, on the pod's loopback. Mounts the kubelet's pod-resources socket.
  enabled: false
  # On the pod's address instead, for Prometheus. It names pods, and has no authentication.
  expose: false
  port: 5678

usage:
  # Each pod's use of its GPU. Adds hostPID, two capabilities, and the query server.
  enabled: false

nodeLabels:
  # Adds get and patch on nodes.
  enabled: false
  extra: {}

# Adds list and delete on pods.
deleteRejectedPods: false

dra:
  # Serve DRA instead of the device plugin API: see docs/dra.md, and drain the node first.
  # Adds RBAC on ResourceSlices, get on claims and nodes, and mounts of plugins_registry and cdi.dir.
  enabled: false
  driver: gpu.intel.com
  shareMode: false
  evict: false
  # DeviceClasses: each name's CEL selector, beyond the driver. The GPUs get the driver's name.
  classes: {}

resources:
  requests: {cpu: 10m, memory: 45Mi}
  limits: {memory: 90Mi}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {operator: Exists, effect: NoSchedule}
affinity: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []
