{{- if and (or .Values.dra.shareMode .Values.dra.evict) (not .Values.dra.enabled) }}
{{- fail "dra.shareMode and dra.evict need dra.enabled" }}
{{- end }}
{{- if and .Values.cdi.renderGroup (not (or .Values.cdi.enabled .Values.dra.enabled)) }}
{{- fail "cdi.renderGroup needs cdi.enabled or dra.enabled" }}
{{- end }}
{{- $api := include "fastdp.usesApi" . }}
{{- $hostPaths := (include "fastdp.hostPaths" . | fromYaml).paths }}
{{- $configMap := or .Values.config .Values.configFiles }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "fastdp.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .Release.Name }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      priorityClassName: system-node-critical
      automountServiceAccountToken: {{ not (empty $api) }}
      {{- if $api }}
      serviceAccountName: {{ .Release.Name }}
      {{- end }}
      {{- if .Values.usage.enabled }}
      hostPID: true
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: fastdp
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "fastdp.args" . | nindent 12 }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if $api }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if .Values.usage.enabled }}
              add: [SYS_PTRACE, DAC_READ_SEARCH] # to read other users' /proc/PID/fd
              {{- end }}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: container_device_plugin_t}
          volumeMounts:
            {{- range $hostPaths }}
            - name: {{ .name }}
              mountPath: {{ .at | default .path | quote }}
              {{- if .readOnly }}
              readOnly: true
              {{- end }}
            {{- end }}
            {{- if $configMap }}
            - {name: config, mountPath: /etc/fastdp, readOnly: true}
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
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
