{{- /* Only fastdp can judge its flags and files, so a hook runs `fastdp check` before anything changes. */}}
{{- include "fastdp.nvidia.adopt" . }}
{{- $files := include "fastdp.files" . | fromJson }}
{{- $named := include "fastdp.nvidia.named" . | default "{}" | fromJson }}
{{- $text := toJson (list .Values.args .Values.env $files $named) }}
{{- $canRun := and (ne (toString (.Values.preflight).enabled) "false") (lt (len $text) 200000) }}
{{- /* The hook lacks the pod's variables and volumes, since it may run on any node. */}}
{{- $lacking := list "$(" "/host/" .Values.stateDir .Values.kubeletDir .Values.cdi.dir }}
{{- range .Values.extraVolumeMounts }}{{ $lacking = append $lacking .mountPath }}{{ end }}
{{- range $lacking }}
{{- $canRun = and $canRun (not (contains . $text)) }}
{{- end }}
{{- if and $canRun (or .Values.args .Values.env $files $named.map) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ trunc 45 .Release.Name | trimSuffix "-" }}-check-{{ toJson .Values | sha256sum | trunc 8 }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "fastdp.labels" (list . dict) }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      {{- /* The ConfigMap does not exist yet, so the files travel in annotations. */}}
      {{- $names := keys $files | sortAlpha }}
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- range $index, $name := $names }}
      {{- $_ := set $annotations (printf "file%d" $index) (get $files $name) }}
      {{- end }}
      {{- $configs := keys ($named.map | default dict) | sortAlpha }}
      {{- range $index, $name := $configs }}
      {{- $_ := set $annotations (printf "nvidia%d" $index) (get $named.map $name) }}
      {{- end }}
      annotations: {{ toJson $annotations }}
      labels: {{ omit (include "fastdp.labels" (list . .Values.podLabels) | fromJson) "app.kubernetes.io/name" | toJson }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      nodeSelector: {{ pick (.Values.nodeSelector | default dict) "kubernetes.io/os" "kubernetes.io/arch" | toJson }}
      {{- range $key := list "imagePullSecrets" "tolerations" "priorityClassName" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: check
          image: {{ include "fastdp.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - check
            {{- include "fastdp.args" . | nindent 12 }}
          env: {{ toJson (.Values.env | default list) }}
          resources: {{ include "fastdp.resources" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/fastdp, readOnly: true}
            - {name: nvidia-configs, mountPath: /etc/fastdp-nvidia, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: nvidia-configs
          downwardAPI:
            items:
              {{- range $index, $name := $configs }}
              - {path: {{ quote $name }}, fieldRef: {fieldPath: "metadata.annotations['nvidia{{ $index }}']"}}
              {{- end }}
        - name: config
          downwardAPI:
            items:
              {{- range $index, $name := $names }}
              - {path: {{ quote $name }}, fieldRef: {fieldPath: "metadata.annotations['file{{ $index }}']"}}
              {{- end }}
{{- end }}
