# One Gateway for the cluster, and a route that sends a tenth of a name's connections to a canary.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: edge, namespace: snigate-system}
spec:
  gatewayClassName: snigate
  listeners:
    - name: tls
      port: 443
      protocol: TLS
      tls: {mode: Passthrough}
      allowedRoutes:
        namespaces: {from: All}
---
apiVersion: gateway.networking.k8s.io/v1
kind: TLSRoute
metadata: {name: shop, namespace: default}
spec:
  parentRefs:
    - {name: edge, namespace: snigate-system}
  hostnames: [shop.example.com]
  rules:
    - backendRefs:
        - {name: shop, port: 443, weight: 90}
        - {name: shop-canary, port: 443, weight: 10}
