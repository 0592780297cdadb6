{{- with include "fastdp.files" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fastdp.metadata" $ | nindent 2 }}
data: {{ toJson . }}
{{- end }}
