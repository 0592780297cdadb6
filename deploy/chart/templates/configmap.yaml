{{- if or .Values.config .Values.configFiles .Values.nvidia.config }}
{{- $files := dict "config.yaml" (include "fastdp.config" .) }}
{{- with .Values.nvidia.config }}
{{- $_ := set $files "nvidia.yaml" . }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fastdp.metadata" . | nindent 2 }}
data: {{ merge $files .Values.configFiles | toJson }}
{{- end }}
