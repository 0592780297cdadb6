{{/* Takes the root and the classes that may select a GPU that is divided on demand.

From 1.35.0 to 1.35.5, and in 1.36.0 and 1.36.1, the scheduler crashes if `allocationMode: All`
matches a device with counters. Earlier releases get the guard too, since they will be upgraded. */}}
{{- define "fastdp.nvidia.guard" -}}
{{- $root := first . }}
{{- $isAtRisk := semverCompare ">=1.32-0, <1.36.2-0" $root.Capabilities.KubeVersion.Version }}
{{- if and $isAtRisk $root.Values.admissionPolicy.enabled $root.Values.dra.enabled (include "fastdp.nvidia.isDynamic" $root) }}
{{- $name := printf "fastdp.%s.%s.claims" $root.Release.Namespace $root.Release.Name }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{ include "fastdp.labels" (list $root dict) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
  variables:
    - name: spec
      expression: "request.resource.resource == 'resourceclaims' ? dyn(object).spec : dyn(object).spec.spec"
    - name: classes
      expression: {{ toJson (last .) | quote }}
  validations:
    - message: >-
        allocationMode: All can crash the scheduler before Kubernetes 1.36.2 if it matches a GPU
        with MIG on demand, so ask for a count
      reason: Forbidden
      expression: >-
        variables.spec.?devices.?requests.orValue([]).all(asked,
        ([asked, asked.?exactly.orValue(asked)] + asked.?firstAvailable.orValue([])).all(each,
        each.?allocationMode.orValue('') != 'All' || !(each.deviceClassName in variables.classes)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{ include "fastdp.labels" (list $root dict) }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
