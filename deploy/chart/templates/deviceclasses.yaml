{{- include "fastdp.nvidia.adopt" . }}
{{- $counted := list "gpu.nvidia.com" "mig.nvidia.com" }}
{{- if and .Values.dra.enabled .Values.dra.createClasses }}
{{- $driver := regexFind `-dra-driver[ =]\S+` (join " " .Values.args) | replace "=" " " | trimPrefix "-dra-driver " | default .Values.dra.driver }}
{{- $version := "resource.k8s.io/v1" }}
{{- range list "v1beta1" "v1beta2" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
{{- $version = printf "resource.k8s.io/%s" . }}
{{- end }}
{{- end }}
{{- $classes := deepCopy (.Values.dra.classes | default dict) }}

{{- /* Beside one vendor's name, each vendor's GPUs have their own. */}}
{{- $vendors := dict "gpu.intel.com" "intel" "gpu.amd.com" "amd" "gpu.nvidia.com" "nvidia" }}
{{- $drivers := list $driver }}
{{- range $name, $vendor := ternary (omit $vendors $driver) dict (hasKey $vendors $driver) }}
{{- $isNamed := or (eq $vendor "intel") (contains $vendor (join " " $.Values.args)) (and (eq $vendor "nvidia") $.Values.nvidia.enabled) }}
{{- if or $isNamed $.Values.auto $.Values.config (regexMatch "-(auto|driver|resource.naming)" (join " " $.Values.args)) }}
{{- $drivers = append $drivers $name }}
{{- end }}
{{- end }}

{{- /* Every release of a driver wants the class of its GPUs. The first one keeps it. */}}
{{- $usual := dict }}
{{- range $drivers }}{{ $_ := set $usual . dict }}{{ end }}
{{- if hasKey $usual "gpu.nvidia.com" }}
{{- range $name, $type := dict "mig.nvidia.com" "mig" "vfio.gpu.nvidia.com" "vfio" }}
{{- $_ := set $usual $name (dict "selector" (printf "device.attributes['gpu.nvidia.com'].type == '%s'" $type)) }}
{{- end }}
{{- end }}
{{- range $name, $class := $usual }}
{{- $found := lookup $version "DeviceClass" "" $name }}
{{- $owner := ($found.metadata).annotations | default dict }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- if and (not (hasKey $classes $name)) (or $isOurs (not $found)) }}
{{- $_ := set $classes $name $class }}
{{- end }}
{{- end }}

{{- range $name, $given := $classes }}
{{- $class := ternary (dict "selector" $given) $given (kindIs "string" $given) }}
{{- $driver := $driver }}
{{- range $other, $vendor := ternary $vendors dict (hasKey $vendors $driver) }}
{{- if or (hasSuffix (printf "%s.com" $vendor) $name) (regexMatch (printf "^[^/]*%s\\.com/" $vendor) ($class.extendedResourceName | default "")) }}
{{- $driver = $other }}
{{- end }}
{{- end }}
{{- $selector := $class.selector }}
{{- $read := regexFind `gpu\.(intel|amd|nvidia)\.com` (regexFind `device\.(attributes|capacity)\[.gpu\.[a-z]+\.com` ($selector | default "")) }}
{{- if and $read (hasKey $vendors $driver) (eq $driver (first $drivers)) }}
{{- $driver = $read }}
{{- end }}
{{- $driver = $class.driver | default $driver }}
{{- if and $read (ne $read $driver) }}
{{- fail (printf "dra.classes.%s: its selector reads %s, but its devices are those of %s" $name $read $driver) }}
{{- end }}
{{- if and (not $selector) (eq $name $driver) }}
{{- $selector = printf "device.attributes[%q].type in ['gpu', 'vf'%s]" $driver (ternary ", 'amdgpu', 'amdgpu-partition'" "" (eq $driver "gpu.amd.com")) }}
{{- else if and (not $selector) $class.extendedResourceName }}
{{- $selector = printf "device.attributes[%q].resource == %q" $driver $class.extendedResourceName }}
{{- end }}
{{- if or (eq $driver "gpu.nvidia.com") (not (hasKey $vendors $driver)) }}
{{- $counted = append $counted $name }}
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
{{- include "fastdp.nvidia.guard" (list . (uniq $counted)) }}
