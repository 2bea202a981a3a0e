{{- $name := include "snigate.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{ include "snigate.metadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, tlsroutes, tcproutes, referencegrants]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses/status, gateways/status, tlsroutes/status, tcproutes/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [namespaces, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [snigate.io]
    resources: [listenerpolicies, routepolicies, backendpolicies]
    verbs: [list, watch]
  - apiGroups: [snigate.io]
    resources: [listenerpolicies/status, routepolicies/status, backendpolicies/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if .Values.ingressClass }}
  - apiGroups: [networking.k8s.io]
    resources: [ingresses]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    verbs: [patch]
  {{- end }}
  {{- if .Values.domains.enabled }}
  - apiGroups: [networks.blanketops.dev]
    resources: [routes]
    verbs: [list, watch]
  - apiGroups: [networks.blanketops.dev]
    resources: [domains]
    verbs: [list, watch, patch]
  - apiGroups: [networks.blanketops.dev]
    resources: [domains/status, routes/status]
    verbs: [update]
  # RBAC can't select by label.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update]
  {{- end }}
  {{- if .Values.domains.injectSidecars }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}-webhook]
    verbs: [get, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ include "snigate.metadata" . }}
rules:
  # RBAC can't limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ include "snigate.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
