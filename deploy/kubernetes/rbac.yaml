apiVersion: v1
kind: Namespace
metadata:
  name: snigate-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: snigate, namespace: snigate-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: snigate}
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: snigate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: snigate}
subjects:
  - {kind: ServiceAccount, name: snigate, namespace: snigate-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: snigate, namespace: snigate-system}
rules:
  # RBAC can't limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [snigate]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: snigate, namespace: snigate-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: snigate}
subjects:
  - {kind: ServiceAccount, name: snigate, namespace: snigate-system}
