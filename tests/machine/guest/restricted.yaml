# A plain-text workload on loopback, with every kind of probe, in a namespace that is strict about its Pods.
apiVersion: v1
kind: Namespace
metadata: {name: strict, labels: {pod-security.kubernetes.io/enforce: restricted}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: defaults, namespace: strict}
spec:
  limits:
    - type: Container
      default: {cpu: "1", memory: 128Mi}
      defaultRequest: {cpu: 50m, memory: 32Mi}
      max: {cpu: "1", memory: 512Mi}
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Route
metadata: {name: web, namespace: strict}
spec:
  contract: {host: web.example.com, serviceUnitRef: {name: web}}
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Domain
metadata: {name: web, namespace: strict}
spec:
  contract: {host: web.example.com, routeRef: {name: web}, tlsStrategy: custom}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: strict}
spec:
  selector: {app: web}
  ports: [{name: https, port: 443, targetPort: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: strict}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      labels: {app: web, snigate.io/domain: web}
      annotations: {snigate.io/forward-port: "8080"}
    spec:
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: web
          image: busybox:stable
          command: [sh, -c, "cd /tmp; echo web > index.html; touch ready; exec httpd -f -p 127.0.0.1:8080"]
          securityContext: {runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {tcpSocket: {port: 8080}, timeoutSeconds: 10, failureThreshold: 30}
          livenessProbe: {httpGet: {port: http}, timeoutSeconds: 10}
          readinessProbe: {httpGet: {port: 8080, path: /ready}, timeoutSeconds: 10, periodSeconds: 5}
