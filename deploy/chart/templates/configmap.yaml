{{- if or .Values.config .Values.configFiles }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fastdp.metadata" . | nindent 2 }}
data: {{ merge (dict "config.yaml" .Values.config) .Values.configFiles | toJson }}
{{- end }}
