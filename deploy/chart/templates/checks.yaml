{{- /* Values that do not go together. This file renders nothing. */}}
{{- include "fastdp.nvidia.adopt" . }}
{{- if and (or .Values.dra.shareMode .Values.dra.evict) (not .Values.dra.enabled) }}
{{- fail "dra.shareMode and dra.evict need dra.enabled" }}
{{- end }}
{{- if and .Values.cdi.renderGroup (not (or .Values.cdi.enabled .Values.dra.enabled)) }}
{{- fail "cdi.renderGroup needs cdi.enabled or dra.enabled" }}
{{- end }}
{{- $nvidia := .Values.nvidia }}
{{- range $name, $value := omit $nvidia "runtimeClassName" }}
{{- if and $value (not (or $nvidia.enabled $.Values.auto)) }}
{{- fail (printf "nvidia.%s needs nvidia.enabled or auto" $name) }}
{{- end }}
{{- end }}
{{- if kindIs "map" $nvidia.config }}
{{- if and $nvidia.config.name $nvidia.config.map }}
{{- fail "nvidia.config: set name or map, and not both" }}
{{- end }}
{{- if and $nvidia.config.default $nvidia.config.map (not (hasKey $nvidia.config.map $nvidia.config.default)) }}
{{- fail (printf "nvidia.config.default: the map has no %s" $nvidia.config.default) }}
{{- end }}
{{- end }}
{{- range list "limit" "mps" }}
{{- if and (has . $.Values.enforce.means) (not $.Values.dra.shareMode) }}
{{- fail (printf "enforce.means: %s needs dra.shareMode" .) }}
{{- end }}
{{- end }}
{{- if and (or (has "mps" .Values.enforce.means) (.Values.mps).enabled) (not (or $nvidia.enabled .Values.auto)) }}
{{- fail "MPS needs nvidia.enabled or auto" }}
{{- end }}
{{- if and (has "mps" .Values.enforce.means) (not (include "fastdp.nvidia.runsMps" .)) }}
{{- fail "enforce.means: mps needs the DaemonSet that mps.enabled turns off" }}
{{- end }}
{{- if and (eq (toString $nvidia.migStrategy) "dynamic") (not (and .Values.dra.enabled (include "fastdp.nvidia.hostAccess" .))) }}
{{- fail "nvidia.migStrategy: dynamic needs dra.enabled and nvidia.hostAccess" }}
{{- end }}
{{- if and (has "compute" .Values.enforce.means) (not (has "evict" .Values.enforce.means)) }}
{{- fail "enforce.means: compute needs evict too" }}
{{- end }}
{{- if and (.Values.heal).dryRun (not (.Values.heal).means) }}
{{- fail "heal.dryRun needs heal.means" }}
{{- end }}
{{- if and .Values.dra.evict (include "fastdp.heals.evict" .) }}
{{- fail "heal.means: evict takes the place of dra.evict, so turn that off" }}
{{- end }}
{{- if and .Values.prometheusRule.dcgmNames (not .Values.prometheusRule.enabled) }}
{{- fail "prometheusRule.dcgmNames needs prometheusRule.enabled" }}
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
{{- range $name, $value := dict "config.yaml" "config" "nvidia.yaml" "nvidia.config" }}
{{- if and (hasKey ($.Values.configFiles | default dict) $name) (ternary $.Values.config $nvidia.config (eq $value "config")) }}
{{- fail (printf "configFiles: %s is the name of the file that %s makes" $name $value) }}
{{- end }}
{{- end }}

{{- /* The API server would take each of the rest, and the pod would never work. */}}
{{- if and (include "fastdp.usesQuery" .) (eq (int .Values.query.port) (int .Values.probePort)) }}
{{- fail "query.port and probePort must differ" }}
{{- end }}
{{- $args := printf " %s " (join " " .Values.args) }}
{{- $flags := dict "probe-port" "probePort" }}
{{- if not (or (include "fastdp.usesApi" .) (contains "-kubeconfig" $args)) }}
{{- $flags = merge $flags (dict "dra" "dra.enabled" "events" "events.enabled" "node-cordons" "nodeCordons.enabled" "node-labels" "nodeLabels.enabled" "delete-rejected-pods" "deleteRejectedPods" "enforce" "enforce.means") }}
{{- end }}
{{- if not (contains "-kubeconfig" $args) }}
{{- $flags = merge $flags (dict "heal" "heal.means" "node-report" "nodeReport.enabled") }}
{{- end }}
{{- if not .Values.extraVolumeMounts }}
{{- $flags = merge $flags (dict "state-dir" "stateDir" "device-plugin-path" "devicePluginPath" "plugin-directory" "devicePluginPath" "kubelet-dir" "kubeletDir" "cdi-dir" "cdi.dir") }}
{{- end }}
{{- if not (include "fastdp.samples" .) }}
{{- $_ := set $flags "usage" "usage.enabled" }}
{{- end }}
{{- if eq .Values.registration "watcher" }}
{{- $_ := set $flags "registration" "registration" }}
{{- end }}
{{- range $flag, $value := $flags }}
{{- if regexMatch (printf " --?%s[ =]" $flag) (replace (printf "-%s=false" $flag) "" $args) }}
{{- fail (printf "args: set the value %s instead of --%s, since the pod must change with it" $value $flag) }}
{{- end }}
{{- end }}
{{- with regexFind " --?(version|help|h) " $args }}
{{- fail (printf "args: with%sthe pod would exit at once" .) }}
{{- end }}
{{- if and (contains `"FASTDP_STATE_DIR"` (toJson .Values.env)) (not .Values.extraVolumeMounts) }}
{{- fail "env: set the value stateDir instead of FASTDP_STATE_DIR, since the pod must change with it" }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" .Values.image.repository }}
{{- fail "image.repository: put the tag in image.tag, or the digest in image.digest" }}
{{- end }}
{{- $security := merge (dict) (.Values.securityContext | default dict) (omit (.Values.podSecurityContext | default dict) "runAsUser") }}
{{- if or $security.runAsNonRoot $security.runAsUser }}
{{- fail "securityContext: fastdp must run as root, since the kubelet's sockets belong to root" }}
{{- end }}
{{- if and (include "fastdp.nvidia.hostAccess" .) (or (eq (toString $security.allowPrivilegeEscalation) "false") (eq (toString $security.privileged) "false")) }}
{{- fail "securityContext: NVML needs a privileged pod, unless nvidia.hostAccess is false" }}
{{- end }}
{{- $limit := toString ((.Values.resources).limits).memory }}
{{- if regexMatch "^[0-9.e+]+([kKMG]i?|m)?$" $limit }}
{{- $unit := regexFind "[kKMGm]" $limit }}
{{- $mebibytes := mulf (regexFind "^[0-9.e+]+" $limit | float64) (get (dict "m" 0 "" 0.000001 "k" 0.001 "K" 0.001 "M" 1 "G" 1000) $unit) }}
{{- if lt $mebibytes (subf (include "fastdp.memory" .) 10) }}
{{- fail (printf "resources.limits.memory: %s is too little, since these features need %sMi" $limit (include "fastdp.memory" .)) }}
{{- end }}
{{- end }}
{{- /* Under `helm template`, every lookup is empty. */}}
{{- with include "fastdp.runtimeClass" . }}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (not (lookup "node.k8s.io/v1" "RuntimeClass" "" .)) }}
{{- fail (printf "the cluster has no RuntimeClass %s: create it, or set nvidia.runtimeClassName and runtimeClassName to \"\"" .) }}
{{- end }}
{{- end }}
