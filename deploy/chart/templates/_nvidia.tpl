{{/* NVIDIA's chart has named configs under `config`, where fastdp has its own file. Every template
that depends on either starts by moving them. */}}
{{- define "fastdp.nvidia.adopt" -}}
{{- $config := ternary .Values.config dict (kindIs "map" .Values.config) }}
{{- $theirs := pick $config "map" "name" "default" "fallbackStrategies" }}
{{- if $theirs }}
{{- if .Values.nvidia.config }}
{{- fail (printf "config.%s: put it under nvidia.config, which is set too" (keys $theirs | sortAlpha | first)) }}
{{- end }}
{{- $_ := set .Values.nvidia "config" $theirs }}
{{- $_ := set .Values.nvidia "enabled" true }}
{{- $_ := set .Values "config" (omit $config "map" "name" "default" "fallbackStrategies") }}
{{- end }}
{{- end }}

{{/* Empty for "no". */}}
{{- define "fastdp.nvidia.hostAccess" -}}
{{- $chosen := .Values.nvidia.hostAccess }}
{{- $isOn := ternary $chosen (not (include "fastdp.runtimeClass" .)) (kindIs "bool" $chosen) }}
{{- if and $isOn (or .Values.nvidia.enabled .Values.auto) }}yes{{ end }}
{{- end }}

{{- define "fastdp.nvidia.needsAdmin" -}}
{{- $asks := or (has .Values.nvidia.migStrategy (list "single" "mixed")) (contains "volume-mounts" (toString .Values.nvidia.deviceListStrategy)) }}
{{- if and $asks (not (include "fastdp.nvidia.hostAccess" .)) }}yes{{ end }}
{{- end }}

{{/* What to search for NVIDIA's settings, with those of a ConfigMap that is not the chart's, and no comments. */}}
{{- define "fastdp.nvidia.settings" -}}
{{- $named := include "fastdp.nvidia.named" . | default "{}" | fromJson }}
{{- $stored := and $named (not $named.map) (lookup "v1" "ConfigMap" .Release.Namespace $named.name).data }}
{{- regexReplaceAll `#(\\[^n]|[^\\"])*` (toJson (list .Values.nvidia .Values.args .Values.env .Values.configFiles $stored)) "" }}
{{- end }}

{{- define "fastdp.nvidia.isDynamic" -}}
{{- if regexMatch `(?i)mig[-_]?strategy.{1,14}dynamic` (include "fastdp.nvidia.settings" .) }}yes{{ end }}
{{- end }}

{{/* Once there, the DaemonSet stays, since pods on earlier terms may still be its clients. */}}
{{- define "fastdp.nvidia.runsMps" -}}
{{- $isUsed := or (has "mps" .Values.enforce.means) (regexMatch `(?i)(\b|\\n)mps\W{0,2}\s*:|-enforce.{1,24}mps` (include "fastdp.nvidia.settings" .)) }}
{{- $exists := lookup "apps/v1" "DaemonSet" .Release.Namespace (printf "%s-mps" .Release.Name) }}
{{- $chosen := (.Values.mps).enabled }}
{{- if ternary $chosen (or $isUsed $exists) (kindIs "bool" $chosen) }}yes{{ end }}
{{- end }}

{{- define "fastdp.nvidia.mpsRoot" -}}
{{ (.Values.mps).root | default "/run/nvidia/mps" }}
{{- end }}

{{- define "fastdp.nvidia.driverRoot" -}}
{{ or .Values.nvidia.driverRoot .Values.nvidia.nvidiaDriverRoot "" }}
{{- end }}

{{/* The settings of the named configs, as JSON. Empty if there are none. */}}
{{- define "fastdp.nvidia.named" -}}
{{- $config := ternary .Values.nvidia.config dict (kindIs "map" .Values.nvidia.config) }}
{{- $texts := dict }}
{{- range $name, $given := $config.map }}
{{- $_ := set $texts $name (ternary $given (toYaml $given) (kindIs "string" $given)) }}
{{- end }}
{{- if or $texts $config.name }}
{{- merge (dict "map" $texts "name" ($config.name | default (printf "%s-nvidia" .Release.Name))) (omit $config "map") | toJson }}
{{- end }}
{{- end }}

{{- define "fastdp.nvidia.env" -}}
{{- $nvidia := .Values.nvidia }}
{{- $named := include "fastdp.nvidia.named" . | default "{}" | fromJson }}
{{- $variables := dict
  "DEVICE_LIST_STRATEGY" $nvidia.deviceListStrategy
  "DEVICE_ID_STRATEGY" $nvidia.deviceIDStrategy
  "DEVICE_DISCOVERY_STRATEGY" $nvidia.deviceDiscoveryStrategy
  "PASS_DEVICE_SPECS" $nvidia.compatWithCPUManager
  "FAIL_ON_INIT_ERROR" $nvidia.failOnInitError
  "GDRCOPY_ENABLED" $nvidia.gdrcopyEnabled
  "GDS_ENABLED" $nvidia.gdsEnabled
  "MOFED_ENABLED" $nvidia.mofedEnabled
  "NVIDIA_DEV_ROOT" $nvidia.nvidiaDevRoot
  "MPS_ROOT" (and (include "fastdp.nvidia.runsMps" .) (include "fastdp.nvidia.mpsRoot" .))
  "DEFAULT_CONFIG" $named.default
  "FALLBACK_STRATEGIES" $named.fallbackStrategies }}
{{- range $name, $value := $variables }}
{{- if or $value (kindIs "bool" $value) }}
- {name: {{ $name }}, value: {{ join "," $value | quote }}}
{{- end }}
{{- end }}
{{- if and (or $nvidia.enabled .Values.auto) (not (include "fastdp.nvidia.hostAccess" .)) }}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
{{- if has $nvidia.migStrategy (list "single" "mixed") }}
- {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
{{- end }}
{{- end }}
{{- end }}
