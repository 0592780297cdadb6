apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fastdp
  namespace: kube-system
  labels:
    app.kubernetes.io/name: fastdp
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fastdp
  # The new pod registers before the old one goes, so the node keeps its GPUs.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fastdp
    spec:
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - {operator: Exists, effect: NoSchedule} # GPU nodes are often tainted
      containers:
        - name: fastdp
          image: localhost/fastdp:dev # build it and name it here: see the README
          imagePullPolicy: IfNotPresent
          args:
            - --dev-root=/host/dev
          resources:
            requests: {cpu: 10m, memory: 45Mi}
            limits: {memory: 90Mi} # a CPU limit would throttle the report of a lost GPU
          securityContext:
            runAsUser: 0 # the kubelet's socket belongs to root
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: container_device_plugin_t}
          volumeMounts:
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: state, mountPath: /var/lib/fastdp}
      volumes:
        - name: dev # all of it, since a mount of /dev/dri goes dead with the last GPU
          hostPath: {path: /dev, type: Directory}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/fastdp, type: DirectoryOrCreate}
