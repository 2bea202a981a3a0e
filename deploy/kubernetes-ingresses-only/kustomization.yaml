# The gateway for Ingresses with ssl-passthrough, in a cluster that needs no CRD.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes-without-domains
  - ingress-class.yaml
patches:
  - target: {kind: GatewayClass}
    patch: '{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}'
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --ingress-class=snigate}
  - target: {kind: ClusterRole}
    patch: |
      - {op: add, path: /rules/-, value: {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}}
      - {op: add, path: /rules/-, value: {apiGroups: [networking.k8s.io], resources: [ingresses/status], verbs: [patch]}}
