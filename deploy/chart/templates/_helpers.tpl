{{- define "fastdp.metadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace }}
labels:
  app.kubernetes.io/name: {{ .Release.Name }}
{{- end }}

{{/* Each of these is empty for "no". */}}
{{- define "fastdp.usesApi" -}}
{{ if or .Values.nodeLabels.enabled .Values.deleteRejectedPods .Values.dra.enabled }}yes{{ end }}
{{- end }}

{{- define "fastdp.usesQuery" -}}
{{ if or .Values.query.enabled .Values.query.expose .Values.usage.enabled }}yes{{ end }}
{{- end }}

{{/* The host's directories that the pod mounts, at the same path unless `at` says otherwise. */}}
{{- define "fastdp.hostPaths" -}}
paths:
  - {name: dev, path: /dev, at: /host/dev, readOnly: true, type: Directory}
  {{- if or .Values.dra.enabled (eq .Values.registration "watcher") }}
  - {name: registry, path: {{ printf "%s/plugins_registry" .Values.kubeletDir | quote }}}
  {{- else }}
  - {name: device-plugins, path: {{ quote .Values.devicePluginPath }}}
  {{- end }}
  - {name: state, path: {{ quote .Values.stateDir }}}
  {{- if or .Values.cdi.enabled .Values.dra.enabled }}
  - {name: cdi, path: {{ quote .Values.cdi.dir }}}
  {{- end }}
  {{- if include "fastdp.usesQuery" . }}
  - {name: pod-resources, path: {{ printf "%s/pod-resources" .Values.kubeletDir | quote }}, readOnly: true}
  {{- end }}
  {{- if .Values.usage.enabled }}
  - {name: container-names, path: /var/log/containers, readOnly: true}
  {{- end }}
{{- end }}

{{- define "fastdp.args" -}}
- --dev-root=/host/dev
- --probe-port={{ .Values.probePort }}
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
{{- if .Values.cdi.enabled }}
- --cdi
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
{{- $labels = append $labels (printf "%s=%v" $key $value) }}
{{- end }}
- {{ printf "--node-labels=%s" (join "," $labels) | quote }}
{{- end }}
{{- if .Values.deleteRejectedPods }}
- --delete-rejected-pods
{{- end }}
{{- range .Values.args }}
- {{ quote . }}
{{- end }}
{{- end }}
