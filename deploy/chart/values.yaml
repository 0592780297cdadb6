# With these values, the chart renders deploy/daemonset.yaml. Each opt-in feature adds only the
# mounts, capabilities and RBAC that it needs. Helm's notes name any value that has no effect.

# No image is published: build one and name it here.
image:
  repository: localhost/fastdp
  tag: dev
  digest: "" # sha256:..., which is used instead of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Serve every Intel, AMD and NVIDIA GPU that is found: see docs/deployment.md#a-mixed-fleet.
# It turns on nvidia.hostAccess.
auto: false

# More flags, such as --shared-dev-num=4. See docs/flags.md.
args: []

# The config file, as a map or as text (--set-file config=FILE). Edits apply without a restart.
# In a map, quote IDs and labels. A `nodeSelector` in it adds get, list and watch on nodes.
config:
# Files to put beside it, such as dummy lists, by name.
configFiles: {}

preflight:
  # With args, env or a config, a hook runs `fastdp check` first, and a mistake fails the install.
  # It is skipped if those use one of the pod's variables or volumes, which the hook lacks.
  enabled: true

# Or watcher, which registers through plugins_registry, and mounts device-plugins read-only.
registration: kubelet
devicePluginPath: /var/lib/kubelet/device-plugins
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/fastdp
probePort: 8081

nvidia:
  # Serve nvidia.com/gpu through NVML: see docs/nvidia.md. With `config`, name the resources there.
  enabled: false
  # Makes the pod privileged, and mounts the host's / read-only. Neither fastdp nor the pods with
  # GPUs then need NVIDIA's runtime. It is on unless you name a RuntimeClass, or set it to false.
  hostAccess:
  # The RuntimeClass of NVIDIA's runtime, which then gives an unprivileged pod NVML and the GPUs.
  runtimeClassName: ""
  # Where the host has the driver. With hostAccess, the usual places are searched.
  driverRoot: ""
  # The config file of NVIDIA's plugin, as text. Or, as in NVIDIA's chart, configs that a node's
  # label chooses from: `map` or `name`, with `default` and `fallbackStrategies`. Those add get,
  # list and watch on nodes. Edits apply without a restart.
  config:
  # These are as in NVIDIA's chart, and each overrides the config file. Without hostAccess, MIG and
  # volume-mounts add SYS_ADMIN, which NVIDIA's runtime asks for.
  migStrategy: "" # dynamic, with dra.enabled, makes slices on demand: see docs/sharing.md
  deviceListStrategy:
  deviceIDStrategy:
  deviceDiscoveryStrategy:
  compatWithCPUManager:
  failOnInitError:
  gdrcopyEnabled:
  gdsEnabled:
  mofedEnabled:
  nvidiaDriverRoot: # another name for driverRoot
  nvidiaDevRoot:

mps:
  # A second DaemonSet, privileged and with hostPID, runs NVIDIA's MPS control daemons: see
  # docs/sharing.md. It comes when the values use MPS, and then stays until you set this to false.
  enabled:
  root: /run/nvidia/mps

cdi:
  enabled: false
  renderGroup: false
  dir: /var/run/cdi

query:
  # Metrics and JSON, on the pod's loopback.
  enabled: false
  # On the pod's address instead, as the port `metrics`. It names pods, and has no authentication.
  expose: false
  port: 5678

# The Prometheus Operator's objects. `labels` are those that your Prometheus selects them by.
podMonitor:
  enabled: false # needs query.expose
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false # in one release for each cluster
  labels: {}
  dcgmNames: false # Also records the telemetry under dcgm-exporter's names.
# A ConfigMap with the Grafana dashboard. Grafana's sidecar looks for the label grafana_dashboard.
dashboard:
  enabled: false # in one release for each cluster
  labels: {}

events:
  # Faults as Events on the Node and its pods, and the Node condition DevicesUnhealthy.
  # Adds get on nodes and pods, patch on nodes/status, and create and patch on Events.
  enabled: false

nodeCordons:
  # Cordons by the Node annotation cordon.fastdp/DEVICE=reason.
  # Adds get, list and watch on nodes, and create and patch on Events.
  enabled: false

nodeReport:
  # Lists each node's GPUs in an annotation on its Node, for `kubectl fastdp`: see docs/kubectl.md.
  # It turns on events and nodeCordons, and needs no right besides theirs.
  enabled: false

telemetry:
  # Reads each GPU's sensors, and finds idle GPUs: see docs/observing.md.
  # It mounts the root cgroup read-only, where xe shows its VRAM. Prometheus needs query.expose.
  enabled: false
  period: 15s
  idleAfter: 30m

admissionPolicy:
  # When the pods have a token, confines each one's writes to its own node. Needs Kubernetes 1.30.
  # A pod can then change its Node's condition, report and, with nodeLabels, labels. It can delete
  # only pods that its node rejected, and evict only its node's pods, once the API server's cache
  # has them. For each of those evictions, the API server goes through the pods of that namespace.
  # With MIG on demand, it also refuses the claims that would crash the scheduler.
  enabled: true

usage:
  # Each pod's use of its GPU. Adds hostPID, the capabilities SYS_PTRACE and DAC_READ_SEARCH, a
  # read-only mount of /var/log/containers, and the query server.
  enabled: false

# Lets the pod open GPUs, which a pod spec can allow in no smaller way. The kernel then shows every
# compute partition of an AMD GPU, and the VRAM of an i915 card.
privileged: false

enforce:
  # Any of limit, evict, compute and mps: see docs/sharing.md.
  # limit makes the mount of the root cgroup writable, and adds get on pods. evict adds hostPID,
  # SYS_PTRACE, DAC_READ_SEARCH, read-only mounts of /var/log/containers and the root cgroup, get on
  # pods, and create on evictions and Events.
  means: []
  grace: 30s

heal:
  # evict, repair or both: see docs/healing.md. Either turns on events, and adds a Lease.
  # evict turns on nodeCordons, and adds get and list on pods, and create on evictions.
  # repair adds hostPID, SYS_PTRACE, DAC_READ_SEARCH, and write access to /sys/bus and /sys/devices.
  # It also lifts the pod's AppArmor and SELinux confinement.
  means: []
  dryRun: false
  # The most GPUs to heal in one window, on each node and on all together.
  nodeLimit: 4
  fleetLimit: 10
  window: 10m
  retry: 1m # between two repairs of one GPU

nodeLabels:
  # Adds get and patch on nodes.
  enabled: false
  extra: {}

# Adds list and delete on pods.
deleteRejectedPods: false

dra:
  # Serve DRA instead of the device plugin API: see docs/dra.md.
  # Adds RBAC on ResourceSlices, and get on claims and nodes.
  # Also mounts the root cgroup read-only, where xe shows its VRAM.
  enabled: false
  # With a vendor's name, such as this one, each vendor's GPUs get their own driver and class:
  # gpu.intel.com, gpu.amd.com or gpu.nvidia.com. Any other name takes every device.
  driver: gpu.intel.com
  shareMode: false
  evict: false # adds get on pods, and create and patch on Events
  # DeviceClasses by name, beside each driver's class of GPUs, which has its name. Each is a CEL
  # selector, or a map of `driver`, `selector` and `extendedResourceName`:
  #   i915.gpu.intel.com: {extendedResourceName: gpu.intel.com/i915}
  # With no selector, it selects the resource that `extendedResourceName` names. The driver defaults
  # to that of the vendor whose domain is in the name, `extendedResourceName` or selector, and else
  # to `driver` above.
  classes: {}
  # The default classes include mig.nvidia.com and vfio.gpu.nvidia.com, and each is left out if the
  # cluster has one of that name. false leaves every class to another release.
  createClasses: true

# `auto` follows the features that are on: see docs/deployment.md#memory. The limit leaves room for
# `kubectl exec`, or for the longest list of devices.
resources:
  requests: {cpu: 10m, memory: auto}
  limits: {memory: auto}

# maxUnavailable turns the surge off. Pods that start on a node during its update are then rejected.
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
priorityClassName: system-node-critical
runtimeClassName: "" # outranks nvidia.runtimeClassName
# Each key here replaces the chart's own key of the container's security context.
securityContext: {}
podSecurityContext: {}
# More variables, as in a pod spec. One with the name of the chart's own replaces it.
env: []
labels: {} # on every object, and on the pods
podLabels: {}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {operator: Exists, effect: NoSchedule}
affinity: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []
