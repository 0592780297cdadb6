{{- /* Values that do not go together. This file renders nothing. */}}
{{- if and (or .Values.dra.shareMode .Values.dra.evict) (not .Values.dra.enabled) }}
{{- fail "dra.shareMode and dra.evict need dra.enabled" }}
{{- end }}
{{- if and .Values.cdi.renderGroup (not (or .Values.cdi.enabled .Values.dra.enabled)) }}
{{- fail "cdi.renderGroup needs cdi.enabled or dra.enabled" }}
{{- end }}
{{- $nvidia := .Values.nvidia }}
{{- if and (or $nvidia.driverRoot $nvidia.migStrategy $nvidia.config) (not (or $nvidia.enabled .Values.auto)) }}
{{- fail "nvidia.driverRoot, nvidia.migStrategy and nvidia.config need nvidia.enabled or auto" }}
{{- end }}
{{- if and (has "limit" .Values.enforce.means) (not .Values.dra.shareMode) }}
{{- fail "enforce.means: limit needs dra.shareMode" }}
{{- end }}
{{- if and (has "compute" .Values.enforce.means) (not (has "evict" .Values.enforce.means)) }}
{{- fail "enforce.means: compute needs evict too" }}
{{- end }}
{{- if and .Values.podMonitor.enabled (not .Values.query.expose) }}
{{- fail "podMonitor.enabled needs query.expose" }}
{{- end }}
{{- if kindIs "map" .Values.config }}
{{- /* Helm has read 0x0bd5 as 3029 and 0403 as 259, and fastdp would take those for other IDs. */}}
{{- with regexFind `(?i)"(device[-_]?ids|vendor|product|serial|exclude|addresses)":(\[("[^"]*",)*)?[0-9]+` (toJson .Values.config) }}
{{- fail (printf "config: put IDs in quotes, since Helm made a number of one: %s" .) }}
{{- end }}
{{- /* It has also read `yes` as true and 1.10 as 1.1. */}}
{{- with regexFind `(?i)"(node[-_ ]?selector|env)":\{("[^"]*":"(\\.|[^"\\])*",)*"[^"]*":[^"][^,}]*` (toJson .Values.config) }}
{{- fail (printf "config: put the values of labels and variables in quotes, since Helm has changed one: %s" .) }}
{{- end }}
{{- end }}
