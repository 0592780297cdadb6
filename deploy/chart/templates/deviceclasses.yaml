{{- if .Values.dra.enabled }}
{{- $version := "v1" }}
{{- range list "v1beta1" "v1beta2" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- $gpus := printf "device.attributes[%q].type in ['gpu', 'vf']" .Values.dra.driver }}
{{- range $name, $selector := merge (dict) .Values.dra.classes (dict .Values.dra.driver $gpus) }}
---
apiVersion: resource.k8s.io/{{ $version }}
kind: DeviceClass
metadata:
  name: {{ $name }}
spec:
  selectors:
    - cel: {expression: {{ printf "device.driver == %q" $.Values.dra.driver | quote }}}
    {{- with $selector }}
    - cel: {expression: {{ quote . }}}
    {{- end }}
{{- end }}
{{- end }}
