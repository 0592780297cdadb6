{{/* The parts of the container that the chart works out, and that a value may then override. */}}

{{- define "fastdp.env" -}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- if include "fastdp.usesApi" . }}
- {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
{{- end }}
{{- if (.Values.nodeReport).enabled }}
- {name: FASTDP_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: FASTDP_POD, value: "{{ .Release.Namespace }}/$(FASTDP_POD_NAME)"}
{{- end }}
{{- if ne .Values.stateDir "/var/lib/fastdp" }}
- {name: FASTDP_STATE_DIR, value: {{ quote .Values.stateDir }}}
{{- end }}
{{- include "fastdp.nvidia.env" . }}
{{- end }}

{{- define "fastdp.securityContext" -}}
{{- $admin := include "fastdp.nvidia.needsAdmin" . -}}
runAsUser: 0
{{- if or .Values.privileged (.Values.securityContext).privileged (include "fastdp.nvidia.hostAccess" .) }}
privileged: true # Nothing less puts the GPUs' nodes in its device cgroup.
{{- else }}
allowPrivilegeEscalation: {{ not (empty $admin) }} # SYS_ADMIN implies it.
{{- end }}
capabilities:
  drop: [ALL]
  {{- if or (include "fastdp.seesProcesses" .) $admin }}
  add:
    {{- if include "fastdp.seesProcesses" . }}
    - SYS_PTRACE # This and the next are to read other users' /proc/PID/fd.
    - DAC_READ_SEARCH
    {{- end }}
    {{- if $admin }}
    - SYS_ADMIN
    {{- end }}
  {{- end }}
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- if include "fastdp.heals.repair" . }}
{{- /* The usual profiles forbid writing to sysfs, and looking at the node's own processes. */}}
seLinuxOptions: {type: spc_t}
{{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
appArmorProfile: {type: Unconfined}
{{- end }}
{{- else }}
seLinuxOptions: {type: container_device_plugin_t}
{{- end }}
{{- end }}

{{/* In MiB. */}}
{{- define "fastdp.memory" -}}
{{- $need := 45 }}
{{- if include "fastdp.usesApi" . }}{{ $need = add $need 10 }}{{ end }}
{{- if include "fastdp.usesQuery" . }}{{ $need = add $need 5 }}{{ end }}
{{- if include "fastdp.samples" . }}{{ $need = add $need 5 }}{{ end }}
{{- if or .Values.nvidia.enabled .Values.auto }}{{ $need = add $need 35 }}{{ end }}
{{- $need }}
{{- end }}

{{/* `resources`, with each memory of `auto` filled in. */}}
{{- define "fastdp.resources" -}}
{{- $need := include "fastdp.memory" . | atoi }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $limit := toString ($resources.limits).memory }}
{{- if eq $limit "auto" }}
{{- $asked := toString ($resources.requests).memory }}
{{- $unit := ternary 1024 1 (regexMatch "Gi?$" $asked) }}
{{- $least := regexFind "^[0-9.]+[MG]" $asked | trimAll "MG" | float64 | mulf $unit | ceil | int }}
{{- $_ := set $resources.limits "memory" (printf "%dMi" (max (add (mul $need 2) 20) $least)) }}
{{- end }}
{{- if eq (toString ($resources.requests).memory) "auto" }}
{{- /* The API server refuses a request above the limit. */}}
{{- $isLower := and (regexMatch "^[0-9]+Mi?$" $limit) (le (regexFind "[0-9]+" $limit | atoi) (int $need)) }}
{{- $_ := set $resources.requests "memory" (ternary $limit (printf "%dMi" $need) $isLower) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{- define "fastdp.image" -}}
{{- with .Values.image.digest }}
{{- printf "%s@%s" $.Values.image.repository . | quote }}
{{- else }}
{{- printf "%s:%s" .Values.image.repository (include "fastdp.text" .Values.image.tag) | quote }}
{{- end }}
{{- end }}

{{- define "fastdp.runtimeClass" -}}
{{ or .Values.runtimeClassName (and .Values.nvidia.enabled (not .Values.auto) .Values.nvidia.runtimeClassName) "" }}
{{- end }}

{{/* The API server takes either a surge or unavailable pods, and Helm adds our surge to the values. */}}
{{- define "fastdp.updateStrategy" -}}
{{- $strategy := deepCopy (.Values.updateStrategy | default dict) }}
{{- $rolling := $strategy.rollingUpdate | default dict }}
{{- $none := list "0" "0%" "<nil>" }}
{{- $surges := not (has (toString $rolling.maxSurge) $none) }}
{{- $stops := not (has (toString $rolling.maxUnavailable) $none) }}
{{- if eq (toString $strategy.type) "OnDelete" }}
{{- $strategy = pick $strategy "type" }}
{{- else if and $surges $stops (ne (toString $rolling.maxSurge) "1") }}
{{- fail "updateStrategy.rollingUpdate: set maxSurge or maxUnavailable, and not both" }}
{{- else if $stops }}
{{- $_ := set $rolling "maxSurge" 0 }}
{{- else if not $surges }}
{{- $_ := set $rolling "maxUnavailable" 1 }}
{{- end }}
{{- toJson $strategy }}
{{- end }}
