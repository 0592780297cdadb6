{{- include "fastdp.nvidia.adopt" . }}
{{- $api := include "fastdp.usesApi" . }}
{{- $hostPaths := (include "fastdp.hostPaths" . | fromYaml).paths }}
{{- $configMap := include "fastdp.files" . | fromJson }}
{{- $named := include "fastdp.nvidia.named" . | default "{}" | fromJson }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "fastdp.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  updateStrategy: {{ include "fastdp.updateStrategy" . }}
  template:
    metadata:
      {{- /* By this label, `kubectl fastdp` finds out whether a report's author still runs. */}}
      {{- $labels := ternary (dict "fastdp/node-report" "true") dict (not (empty (.Values.nodeReport).enabled)) }}
      labels: {{ include "fastdp.labels" (list . (merge $labels (.Values.podLabels | default dict))) }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ not (empty $api) }}
      {{- if $api }}
      serviceAccountName: {{ .Release.Name }}
      {{- end }}
      {{- with include "fastdp.runtimeClass" . }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      {{- if include "fastdp.seesProcesses" . }}
      hostPID: true
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: fastdp
          image: {{ include "fastdp.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "fastdp.args" . | nindent 12 }}
          env:
            {{- $given := dict }}
            {{- range .Values.env }}
            {{- $_ := set $given .name true }}
            {{- end }}
            {{- range include "fastdp.env" . | fromYamlArray }}
            {{- if not (hasKey $given .name) }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: probes, containerPort: {{ .Values.probePort }}}
            {{- if .Values.query.expose }}
            - {name: metrics, containerPort: {{ .Values.query.port }}}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ include "fastdp.resources" . }}
          {{- $security := include "fastdp.securityContext" . | fromYaml }}
          {{- range $key, $value := .Values.securityContext }}
          {{- $_ := set $security $key $value }}
          {{- end }}
          securityContext: {{ toJson $security }}
          volumeMounts:
            {{- range $hostPaths }}
            - name: {{ .name }}
              mountPath: {{ .at | default .path | quote }}
              {{- if .readOnly }}
              readOnly: true
              {{- end }}
              {{- if and .readOnly (eq .name "cgroup") }}
              recursiveReadOnly: IfPossible # under cgroup v1, each controller is a mount of its own
              {{- end }}
              {{- with .propagation }}
              mountPropagation: {{ . }}
              {{- end }}
            {{- end }}
            {{- if $configMap }}
            - {name: config, mountPath: /etc/fastdp, readOnly: true}
            {{- end }}
            {{- if $named }}
            - {name: nvidia-configs, mountPath: /etc/fastdp-nvidia, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- range $hostPaths }}
        - name: {{ .name }}
          hostPath: {path: {{ quote .path }}, type: {{ .type | default "DirectoryOrCreate" }}}
        {{- end }}
        {{- if $configMap }}
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        {{- end }}
        {{- if $named }}
        - {name: nvidia-configs, configMap: {name: {{ quote $named.name }}}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
