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
  # The new pod is ready once it has registered, and only then does the old one go.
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
          image: localhost/fastdp:dev # build it and name it here: see docs/deployment.md
          imagePullPolicy: IfNotPresent
          args:
            - --dev-root=/host/dev
            - --probe-port=8081
            - --bypath=links # mounts of the host's own links fail under SELinux, and for non-root pods
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: probes, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 45Mi}
            limits: {memory: 110Mi} # a CPU limit would throttle the report of a lost GPU
          securityContext:
            runAsUser: 0 # the kubelet's socket belongs to root
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: container_device_plugin_t} # that type may use the socket
          volumeMounts:
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: state, mountPath: /var/lib/fastdp}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
      volumes:
        - name: dev # all of it, since a mount of /dev/dri goes dead with the last GPU
          hostPath: {path: /dev, type: Directory}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}
        - name: registry # with the next, it lets a pod that got its GPU through DRA end
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/fastdp, type: DirectoryOrCreate}
        - name: pod-resources # the kubelet says there which pods hold a device
          hostPath: {path: /var/lib/kubelet/pod-resources, type: DirectoryOrCreate}
