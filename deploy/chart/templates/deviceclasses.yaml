{{- if and .Values.dra.enabled .Values.dra.createClasses }}
{{- $driver := .Values.dra.driver }}
{{- $version := "resource.k8s.io/v1" }}
{{- range list "v1beta1" "v1beta2" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
{{- $version = printf "resource.k8s.io/%s" . }}
{{- end }}
{{- end }}
{{- $classes := deepCopy (.Values.dra.classes | default dict) }}

{{- /* Every release of a driver wants the class of its GPUs. The first one keeps it. */}}
{{- $found := lookup $version "DeviceClass" "" $driver }}
{{- $owner := ($found.metadata).annotations | default dict }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) }}
{{- if and (not (hasKey $classes $driver)) (or $isOurs (not (hasKey $owner "meta.helm.sh/release-name"))) }}
{{- $_ := set $classes $driver dict }}
{{- end }}

{{- range $name, $given := $classes }}
{{- $class := ternary (dict "selector" $given) $given (kindIs "string" $given) }}
{{- $selector := $class.selector }}
{{- if and (not $selector) (eq $name $driver) }}
{{- $selector = printf "device.attributes[%q].type in ['gpu', 'vf']" $driver }}
{{- else if and (not $selector) $class.extendedResourceName }}
{{- $selector = printf "device.attributes[%q].resource == %q" $driver $class.extendedResourceName }}
{{- end }}
---
apiVersion: {{ $version }}
kind: DeviceClass
metadata:
  name: {{ quote $name }}
  labels: {{ include "fastdp.labels" (list $ dict) }}
spec:
  {{- with $class.extendedResourceName }}
  extendedResourceName: {{ quote . }}
  {{- end }}
  selectors:
    - cel: {expression: {{ printf "device.driver == %q" $driver | quote }}}
    - cel: {expression: {{ printf "device.attributes[%q].type != 'padding'" $driver | quote }}}
    {{- with $selector }}
    - cel: {expression: {{ quote . }}}
    {{- end }}
{{- end }}
{{- end }}
