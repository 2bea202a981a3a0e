# The routes of manifests.yaml, with empty documents, a List, anchors, `<<`, quoted numbers and single values.
---
...
---
kind: List
items:
  - apiVersion: &version lowops.manifests.v1
    kind: PublicIngress
    metadata: {name: default}
    spec: {listen: ":8443", idleTimeout: 90m, extraAlpn: acme-tls/1, deny: 192.0.2.1, maxConnections: "1000"}
  - apiVersion: *version
    kind: PrivateIngress
    metadata: {name: office}
    spec: {listen: "127.0.0.1:9443", idleTimeout: 0, allow: 10.0.0.0/8, acceptProxyProtocol: 10.0.0.2, postgres: yes}
  - apiVersion: *version
    kind: DeploymentConfig
    metadata: &scope {name: blue, organization: acme, organizational-unit: retail, environment: prod, project: web, namespace: shop}
    spec:
      endpoints: [192.0.2.10, "[2001:db8::1]:8443", blue.test]
      ports: {8443: https, 9443: other}
      healthCheck: {healthyThreshold: "1"}
  - {apiVersion: *version, kind: DeploymentConfig, metadata: {name: green, organization: acme}}
  - apiVersion: *version
    kind: TlsRoute
    metadata: {<<: *scope, name: shop}
    spec:
      target: ignored
      description: |
        Two lines
        of text.
      rules:
        - matches: {sniHost: [SHOP.test, xn--bcher-kva.test], alpn: [h2, acme-tls/1]}
          action:
            idleTimeout: 30000ms
            destinations: [{deploymentConfig: blue, port: "9443", weight: "75"}, {deploymentConfig: green, weight: 25}]
        - matches: [{sniHost: "*.shop.test"}, {noSni: true}]
          action: {destinations: [{deploymentConfig: blue}, &green {deploymentConfig: green}]}
  - apiVersion: *version
    kind: TlsRoute
    metadata: {name: rest, organization: acme, private-ingress: office}
    spec: {rules: {matches: {sniHost: "*"}, action: {destinations: *green}}}
---
---
- {apiVersion: lowops.manifests.v1, kind: DeploymentConfig, metadata: &api {name: api, namespace: dev}, spec: {endpoints: 192.0.2.20}}
- apiVersion: &networks networks.blanketops.dev/v1alpha1
  kind: Route
  metadata: *api
  spec: {contract: {host: api.dev.test, serviceUnitRef: {name: api}}}
- apiVersion: *networks
  kind: Domain
  metadata: *api
  spec: {contract: {host: api.dev.test, routeRef: {name: api}, tlsStrategy: custom, mtls: {enforced: true}}}
