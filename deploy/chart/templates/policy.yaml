{{- /* RBAC cannot say "only its own node". From 1.30 a pod's token names its node, so a policy can. */}}
{{- include "fastdp.nvidia.adopt" . }}
{{- if and .Values.admissionPolicy.enabled (include "fastdp.usesApi" .) (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
{{- $name := printf "fastdp.%s.%s" .Release.Namespace .Release.Name }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{ include "fastdp.labels" (list . dict) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE, UPDATE]}
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: fastdp
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}'
  variables:
    - name: node
      expression: request.userInfo.?extra['authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: resource, expression: request.resource.resource}
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: both, expression: "[variables.old, variables.new].filter(each, each != null)"}
  validations:
    - message: fastdp's token must be that of a pod on a node
      reason: Forbidden
      expression: variables.node != ''
    - message: fastdp may change only its own node
      reason: Forbidden
      expression: variables.resource != 'nodes' || request.name == variables.node
    - message: fastdp may change only its node's labels, its report, and the condition DevicesUnhealthy
      reason: Forbidden
      expression: >-
        variables.resource != 'nodes' || (
        {{- range list "?spec" "metadata.?finalizers" "metadata.?ownerReferences" "status.?capacity" "status.?allocatable" "status.?addresses" "status.?daemonEndpoints" "status.?nodeInfo" "status.?images" "status.?volumesInUse" "status.?volumesAttached" }}
        variables.new.{{ . }} == variables.old.{{ . }} &&
        {{- end }}
        {{- /* An old pod may still report during the update that turns that off. */}}
        variables.both.all(one, variables.both.all(other,
        one.metadata.?annotations.orValue({}).all(key, key == 'report.fastdp/v1' ||
        other.metadata.?annotations[?key] == one.metadata.?annotations[?key]))) &&
        {{- if not .Values.nodeLabels.enabled }}
        variables.new.metadata.?labels == variables.old.metadata.?labels &&
        {{- end }}
        variables.new.status.?conditions.orValue([]).filter(each, each.type != 'DevicesUnhealthy') ==
        variables.old.status.?conditions.orValue([]).filter(each, each.type != 'DevicesUnhealthy'))
    - message: fastdp's evictions must have its label, by which the next policy finds them
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || variables.resource != 'pods' ||
        variables.new.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'fastdp'
    - message: fastdp may delete only pods that its own node has rejected
      reason: Forbidden
      expression: >-
        request.operation != 'DELETE' || variables.resource != 'pods' || (
        variables.old.spec.?nodeName.orValue('') == variables.node &&
        variables.old.status.?reason.orValue('') == 'UnexpectedAdmissionError')
    - message: fastdp may write only its own node's ResourceSlices
      reason: Forbidden
      expression: >-
        variables.resource != 'resourceslices' || variables.both.all(each,
        each.spec.?nodeName.orValue('') == variables.node &&
        (each.spec.pool.name + '/').startsWith(variables.node + '/'))
    - message: fastdp may write only Events from its own node, about that node or a pod
      reason: Forbidden
      expression: >-
        variables.resource != 'events' || variables.both.all(each,
        each.?source.?host.orValue('') == variables.node &&
        each.?reportingInstance.orValue('') in ['', variables.node] &&
        (each.involvedObject.kind == 'Pod' ||
        each.involvedObject.kind == 'Node' && each.involvedObject.name == variables.node))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{ include "fastdp.labels" (list . dict) }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- if include "fastdp.evicts" . }}
{{- /* An eviction names a pod but not its node, so each pod of the namespace is a parameter. The
label keeps that work from everybody else's evictions. */}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}.evictions
  labels: {{ include "fastdp.labels" (list . dict) }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/managed-by: fastdp}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
  matchConditions:
    - name: fastdp
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}'
  validations:
    - message: fastdp may evict only pods of its own node
      reason: Forbidden
      expression: >-
        params.metadata.name != request.name || params.spec.?nodeName.orValue('') in
        request.userInfo.?extra['authentication.kubernetes.io/node-name'].orValue([])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}.evictions
  labels: {{ include "fastdp.labels" (list . dict) }}
spec:
  policyName: {{ $name }}.evictions
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
  validationActions: [Deny]
{{- end }}
{{- end }}
