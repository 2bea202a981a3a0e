# Only Domains need this. It lets the gateway read every Secret, because RBAC can't select by
# label. If you have none, use ../kubernetes-without-domains.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: snigate-domains}
rules:
  - apiGroups: [networks.blanketops.dev]
    resources: [routes]
    verbs: [list, watch]
  # `patch` sets a Domain's ownerReference. Under OwnerReferencesPermissionEnforcement, add `delete`
  # here and for Secrets.
  - apiGroups: [networks.blanketops.dev]
    resources: [domains]
    verbs: [list, watch, patch]
  - apiGroups: [networks.blanketops.dev]
    resources: [domains/status, routes/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: snigate-domains}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: snigate-domains}
subjects:
  - {kind: ServiceAccount, name: snigate, namespace: snigate-system}
