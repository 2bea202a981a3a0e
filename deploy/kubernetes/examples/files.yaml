# No Gateway API and no RBAC: snigate's own manifests from a ConfigMap, reloaded as it changes.
apiVersion: v1
kind: ConfigMap
metadata: {name: snigate-routes, namespace: default}
data:
  routes.yaml: |
    apiVersion: lowops.manifests.v1
    kind: TlsRoute
    metadata: {name: shop}
    spec:
      rules:
        - matches: [{sniHost: [shop.example.com]}]
          action:
            destinations: [{deploymentConfig: shop}]
    ---
    # With no endpoints, the name is looked up in DNS, where it is the Service's.
    apiVersion: lowops.manifests.v1
    kind: DeploymentConfig
    metadata: {name: shop}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: snigate-files, namespace: default}
spec:
  selector:
    matchLabels: {app: snigate-files}
  minReadySeconds: 45
  template:
    metadata:
      labels: {app: snigate-files}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 80
      securityContext: {runAsNonRoot: true}
      containers:
        - name: snigate
          image: snigate:0.3.0
          args: [run]
          # --metrics and --admin, as variables, so that `kubectl exec POD -- snigate status` finds the gateway.
          env:
            - {name: SNIGATE_METRICS, value: ":9901"}
            - {name: SNIGATE_ADMIN, value: "127.0.0.1:9902"}
          ports:
            - {name: tls, containerPort: 8443}
            - {name: metrics, containerPort: 9901}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          # kube-proxy uses a terminating Pod only while its readiness probe passes, and SIGTERM would fail that.
          # The sleep has to outlast the time that the load balancer needs to notice.
          lifecycle:
            preStop:
              sleep: {seconds: 45}
          # The whole folder: a subPath mount never changes.
          volumeMounts:
            - {name: routes, mountPath: /etc/snigate, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: routes
          configMap: {name: snigate-routes}
