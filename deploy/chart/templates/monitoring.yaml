{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "fastdp.labels" (list . .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval | default "30s" }}
      honorLabels: true # Container series name the pod that holds the GPU.
      relabelings: # The alerts and the dashboard go by these two labels.
        - {action: replace, targetLabel: job, replacement: fastdp}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "fastdp.labels" (list . .Values.prometheusRule.labels) }}
spec:
  {{- $files := ternary (list "alerts" "dcgm") (list "alerts") (not (empty .Values.prometheusRule.dcgmNames)) }}
  groups:
    {{- range $files }}
    {{- ($.Files.Get (printf "files/%s.yaml" .) | fromYaml).groups | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- if .Values.dashboard.enabled }}
{{- $labels := merge (dict) (.Values.dashboard.labels | default dict) (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ include "fastdp.labels" (list . $labels) }}
data:
  fastdp.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
