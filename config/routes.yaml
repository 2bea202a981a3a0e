# Routes say which backend gets a connection, by the name (SNI) and the protocols (ALPN) in its
# ClientHello. No ingress is declared here, so they are served on `--listen`.

apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata:
  name: shop
spec:
  description: A tenth of HTTP/2 goes to the canary; older clients stay on the old servers.
  rules:
    # The first rule that holds wins. This one needs both the name and the protocol.
    - matches:
        - sniHost: [shop.example.com]
          alpn: [h2]
      action:
        idleTimeout: 30s
        destinations:
          # Each connection draws one, with the odds of its weight.
          - {deploymentConfig: shop, weight: 90}
          - {deploymentConfig: shop-canary, weight: 10}

    - matches:
        - sniHost: [shop.example.com]
      action:
        destinations:
          - deploymentConfig: shop-legacy
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata:
  name: apps
spec:
  rules:
    # A wildcard covers one or more labels. YAML needs the quotes.
    - matches:
        - sniHost: ["*.apps.example.com"]
      action:
        destinations:
          - deploymentConfig: apps
