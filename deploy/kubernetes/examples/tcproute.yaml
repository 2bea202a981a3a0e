# A port of its own for a database. The gateway's Service needs the port too: `tcpPorts` in the chart.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: db, namespace: default}
spec:
  gatewayClassName: snigate
  listeners:
    - {name: postgres, port: 5432, protocol: TCP}
---
# Gateway API 1.4 has it as v1alpha2.
apiVersion: gateway.networking.k8s.io/v1
kind: TCPRoute
metadata:
  name: db
  namespace: default
  annotations: {snigate.io/requires-policy: "true"}
spec:
  parentRefs: [{name: db}]
  rules:
    - backendRefs: [{name: db, port: 5432}]
---
apiVersion: snigate.io/v1alpha1
kind: RoutePolicy
metadata: {name: db, namespace: default}
spec:
  targetRefs: [{kind: TCPRoute, name: db}]
  allow: [192.0.2.0/24]
