{{- define "fastdp.metadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace }}
labels: {{ include "fastdp.labels" (list . dict) }}
{{- end }}

{{/* Takes the root and an object's own labels. None may replace the label that selects the pods. */}}
{{- define "fastdp.labels" -}}
{{- $root := first . }}
{{- $ours := dict "app.kubernetes.io/name" $root.Release.Name }}
{{- merge $ours (last . | default dict) ($root.Values.labels | default dict) | toJson }}
{{- end }}

{{- define "fastdp.config" -}}
{{- if kindIs "map" .Values.config }}{{ toYaml .Values.config }}{{ else }}{{ .Values.config | default "" }}{{ end }}
{{- end }}

{{/* The files of /etc/fastdp, as JSON. */}}
{{- define "fastdp.files" -}}
{{- $files := deepCopy (.Values.configFiles | default dict) }}
{{- with .Values.config }}{{ $_ := set $files "config.yaml" (include "fastdp.config" $) }}{{ end }}
{{- if and .Values.nvidia.config (kindIs "string" .Values.nvidia.config) }}
{{- $_ := set $files "nvidia.yaml" .Values.nvidia.config }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* Helm reads every number as a float, and would print 20260101 as 2.0260101e+07. */}}
{{- define "fastdp.text" -}}
{{ ternary (int64 .) . (kindIs "float64" .) }}
{{- end }}

{{/* What to search for keys: the flags, and the config with no comments, aliases or variables if Helm can read it. */}}
{{- define "fastdp.settings" -}}
{{- $text := include "fastdp.config" . }}
{{- $parsed := fromYaml $text }}
{{- $keys := regexReplaceAll `(?i)"env":\{("(\\.|[^"\\])*"|[^}"])*\}` (toJson $parsed) "" }}
{{- ternary $text $keys (hasKey $parsed "Error") }} {{ join " " .Values.args }}
{{- end }}

{{/* Each of these is empty for "no". */}}
{{- define "fastdp.heals.evict" -}}
{{ if has "evict" (.Values.heal).means }}yes{{ end }}
{{- end }}

{{- define "fastdp.heals.repair" -}}
{{ if has "repair" (.Values.heal).means }}yes{{ end }}
{{- end }}

{{- define "fastdp.evicts" -}}
{{ if or (include "fastdp.heals.evict" .) (has "evict" .Values.enforce.means) }}yes{{ end }}
{{- end }}

{{- define "fastdp.usesEvents" -}}
{{ if or .Values.events.enabled (.Values.nodeReport).enabled (.Values.heal).means }}yes{{ end }}
{{- end }}

{{- define "fastdp.seesProcesses" -}}
{{ or (include "fastdp.samples" .) (include "fastdp.heals.repair" .) }}
{{- end }}

{{- define "fastdp.watchesNode" -}}
{{- $selects := regexMatch `(?i)node[-_ ]?selector["']?\s*:` (include "fastdp.settings" .) }}
{{- if or .Values.nodeCordons.enabled (.Values.nodeReport).enabled (include "fastdp.heals.evict" .) $selects (include "fastdp.nvidia.named" .) }}yes{{ end }}
{{- end }}

{{/* The revision that turns DRA off keeps its rights, so that its pods can withdraw the slices. */}}
{{- define "fastdp.usesSlices" -}}
{{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace .Release.Name | toJson }}
{{- if or .Values.dra.enabled (contains `"--dra"` $running) }}yes{{ end }}
{{- end }}

{{- define "fastdp.usesApi" -}}
{{ if or .Values.nodeLabels.enabled .Values.deleteRejectedPods (include "fastdp.usesSlices" .) (include "fastdp.evicts" .) (include "fastdp.usesEvents" .) (include "fastdp.watchesNode" .) }}yes{{ end }}
{{- end }}

{{- define "fastdp.samples" -}}
{{ if or .Values.usage.enabled (has "evict" .Values.enforce.means) }}yes{{ end }}
{{- end }}

{{- define "fastdp.readsCgroups" -}}
{{ if or .Values.dra.enabled (has "evict" .Values.enforce.means) (.Values.telemetry).enabled }}yes{{ end }}
{{- end }}

{{- define "fastdp.usesQuery" -}}
{{ if or .Values.query.enabled .Values.query.expose .Values.usage.enabled }}yes{{ end }}
{{- end }}

{{/* The host's directories that the pod mounts, at the same path unless `at` says otherwise. */}}
{{- define "fastdp.hostPaths" -}}
paths:
  - {name: dev, path: /dev, at: /host/dev, readOnly: true, type: Directory}
  {{- /* Pods may hold GPUs through either API, whichever the values choose now. */}}
  - {name: device-plugins, path: {{ quote .Values.devicePluginPath }}, readOnly: {{ eq .Values.registration "watcher" }}}
  - {name: registry, path: {{ printf "%s/plugins_registry" .Values.kubeletDir | quote }}}
  - {name: cdi, path: {{ quote .Values.cdi.dir }}}
  - {name: state, path: {{ quote .Values.stateDir }}}
  {{- if include "fastdp.readsCgroups" . }}
  - {name: cgroup, path: /sys/fs/cgroup, at: /host/cgroup, readOnly: {{ not (has "limit" .Values.enforce.means) }}, type: Directory}
  {{- end }}
  - {name: pod-resources, path: {{ printf "%s/pod-resources" .Values.kubeletDir | quote }}, readOnly: true}
  {{- if include "fastdp.nvidia.hostAccess" . }}
  - {name: host-root, path: /, at: /host/root, readOnly: true, type: Directory, propagation: HostToContainer}
  {{- else if include "fastdp.nvidia.driverRoot" . | trimAll "/" }}
  - {name: nvidia-driver, path: {{ include "fastdp.nvidia.driverRoot" . | quote }}, readOnly: true, propagation: HostToContainer}
  {{- end }}
  {{- if include "fastdp.heals.repair" . }}
  - {name: sys-bus, path: /sys/bus, type: Directory}
  - {name: sys-devices, path: /sys/devices, type: Directory}
  {{- end }}
  {{- if include "fastdp.samples" . }}
  - {name: container-names, path: /var/log/containers, readOnly: true}
  {{- end }}
{{- end }}

{{- define "fastdp.args" -}}
- --dev-root=/host/dev
- --probe-port={{ .Values.probePort }}
- --bypath=links
{{- range $flag := list
  (list "registration" .Values.registration "kubelet")
  (list "device-plugin-path" .Values.devicePluginPath "/var/lib/kubelet/device-plugins")
  (list "kubelet-dir" .Values.kubeletDir "/var/lib/kubelet")
  (list "state-dir" .Values.stateDir "/var/lib/fastdp")
  (list "cdi-dir" .Values.cdi.dir "/var/run/cdi") }}
{{- if ne (index $flag 1) (index $flag 2) }}
- {{ printf "--%s=%s" (index $flag 0) (index $flag 1) | quote }}
{{- end }}
{{- end }}
{{- if .Values.config }}
- --config=/etc/fastdp/config.yaml
{{- end }}
{{- if .Values.auto }}
- --auto
{{- else if and .Values.nvidia.enabled (not .Values.config) }}
- --resource=nvidia.com/gpu
{{- end }}
{{- if include "fastdp.nvidia.hostAccess" . }}
- --host-root=/host/root
{{- end }}
{{- with include "fastdp.nvidia.driverRoot" . }}
- {{ printf "--nvidia-driver-root=%s" . | quote }}
{{- end }}
{{- with .Values.nvidia.migStrategy }}
- --mig-strategy={{ . }}
{{- end }}
{{- if include "fastdp.nvidia.named" . }}
- --config-file=/etc/fastdp-nvidia
{{- else if and .Values.nvidia.config (kindIs "string" .Values.nvidia.config) }}
- --config-file=/etc/fastdp/nvidia.yaml
{{- end }}
{{- if .Values.cdi.enabled }}
- --cdi
{{- end }}
{{- if include "fastdp.readsCgroups" . }}
- --cgroup-root=/host/cgroup
{{- end }}
{{- if .Values.dra.enabled }}
- --dra
- --dra-driver={{ .Values.dra.driver }}
{{- end }}
{{- if .Values.dra.shareMode }}
- --share-mode
{{- end }}
{{- if .Values.dra.evict }}
- --dra-evict
{{- end }}
{{- with .Values.enforce.means }}
- --enforce={{ join "," . }}
{{- end }}
{{- if has "evict" .Values.enforce.means }}
- {{ printf "--enforce-grace=%s" .Values.enforce.grace | quote }}
{{- end }}
{{- with (.Values.heal).means }}
- --heal={{ join "," . }}
- --heal-lease={{ $.Release.Namespace }}/{{ $.Release.Name }}-heal
{{- range $value, $flag := dict "nodeLimit" "node-limit" "fleetLimit" "fleet-limit" "window" "window" }}
{{- with get $.Values.heal $value }}
- --heal-{{ $flag }}={{ include "fastdp.text" . }}
{{- end }}
{{- end }}
{{- if and (has "repair" .) $.Values.heal.retry }}
- --heal-retry={{ $.Values.heal.retry }}
{{- end }}
{{- if $.Values.heal.dryRun }}
- --heal-dry-run
{{- end }}
{{- end }}
{{- if .Values.cdi.renderGroup }}
- --cdi-render-group
{{- end }}
{{- if include "fastdp.usesQuery" . }}
- --query-port={{ .Values.query.port }}
{{- end }}
{{- if .Values.query.expose }}
- --query-addr=*
{{- end }}
{{- if .Values.usage.enabled }}
- --usage
{{- end }}
{{- if .Values.nodeLabels.enabled }}
{{- $labels := list }}
{{- range $key, $value := .Values.nodeLabels.extra }}
{{- $labels = append $labels (printf "%s=%s" $key (include "fastdp.text" $value)) }}
{{- end }}
- {{ printf "--node-labels=%s" (join "," $labels) | quote }}
{{- end }}
{{- if .Values.deleteRejectedPods }}
- --delete-rejected-pods
{{- end }}
{{- if .Values.events.enabled }}
- --events
{{- end }}
{{- if .Values.nodeCordons.enabled }}
- --node-cordons
{{- end }}
{{- if (.Values.nodeReport).enabled }}
- --node-report
{{- end }}
{{- if (.Values.telemetry).enabled }}
- --telemetry
- --telemetry-period={{ .Values.telemetry.period | default "15s" }}
- --idle-after={{ .Values.telemetry.idleAfter | default "30m" }}
{{- end }}
{{- range .Values.args }}
- {{ quote . }}
{{- end }}
{{- end }}
