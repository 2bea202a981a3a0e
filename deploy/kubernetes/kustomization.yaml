# The gateway. Install the Gateway API CRDs and crds.yaml first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - rbac-domains.yaml
  - gateway.yaml
images:
  # Point this at the registry that you pushed the image to.
  - name: snigate
    newTag: 0.3.0
