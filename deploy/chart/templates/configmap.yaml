{{- include "fastdp.nvidia.adopt" . }}
{{- with include "fastdp.files" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fastdp.metadata" $ | nindent 2 }}
data: {{ toJson . }}
{{- end }}
{{- $named := include "fastdp.nvidia.named" . | default "{}" | fromJson }}
{{- with $named.map }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ include "fastdp.metadata" $ | fromYaml | merge (dict "name" $named.name) | toJson }}
data: {{ toJson . }}
{{- end }}
