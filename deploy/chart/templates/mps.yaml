{{- include "fastdp.nvidia.adopt" . }}
{{- if include "fastdp.nvidia.runsMps" . }}
{{- $name := printf "%s-mps" .Release.Name }}
{{- $own := dict "app.kubernetes.io/name" $name }}
{{- $root := include "fastdp.nvidia.mpsRoot" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "fastdp.labels" (list . dict) }}
spec:
  selector:
    matchLabels: {{ toJson $own }}
  # Its clients would end with it, so an upgrade of the chart leaves its pods alone.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {{ merge $own (include "fastdp.labels" (list . .Values.podLabels) | fromJson) | toJson }}
    spec:
      automountServiceAccountToken: false
      hostPID: true # MPS's server finds its clients by their process IDs.
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: mps
          image: {{ include "fastdp.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [mps, --host-root=/host/root, {{ printf "--state-dir=%s" .Values.stateDir | quote }}]
          # It has no limit, since NVIDIA's servers run here, and grow with their clients.
          resources:
            requests: {cpu: 10m, memory: 40Mi}
          securityContext: {runAsUser: 0, privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: host-root, mountPath: /host/root, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: {{ quote .Values.stateDir }}}
            - {name: mps, mountPath: {{ quote $root }}, mountPropagation: Bidirectional}
      volumes:
        - {name: host-root, hostPath: {path: /, type: Directory}}
        - {name: state, hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}}
        - {name: mps, hostPath: {path: {{ quote $root }}, type: DirectoryOrCreate}}
{{- end }}
