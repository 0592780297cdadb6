{{- include "fastdp.nvidia.adopt" . }}
{{- if include "fastdp.usesApi" . }}
{{- $name := printf "%s-%s" .Release.Namespace .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fastdp.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{ include "fastdp.labels" (list . dict) }}
rules:
  {{- if .Values.nodeLabels.enabled }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
  {{- if include "fastdp.usesSlices" . }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  {{- end }}
  {{- if include "fastdp.heals.evict" . }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- end }}
  {{- if include "fastdp.evicts" . }}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  {{- end }}
  {{- if or .Values.dra.evict (has "limit" .Values.enforce.means) }}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  {{- end }}
  {{- if include "fastdp.usesEvents" . }}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  {{- if or (include "fastdp.usesEvents" .) .Values.nodeCordons.enabled .Values.dra.evict }}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- end }}
  {{- if include "fastdp.watchesNode" . }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  {{- end }}
  {{- if .Values.deleteRejectedPods }}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{ include "fastdp.labels" (list . dict) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
