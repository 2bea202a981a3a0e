# The gateway without Domains, and so without any right to Secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - target: {name: snigate-domains}
    patch: '{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}'
  - target: {kind: Deployment}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/2, value: --domains=on}
      - {op: replace, path: /spec/template/spec/containers/0/args/2, value: --domains=off}
