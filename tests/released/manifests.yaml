# Every field of every kind, spelled plainly. Nothing here is ever bound or dialled.
apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: default}
spec:
  listen: [":8443", "0.0.0.0:8444", "[::]:8444"]
  helloTimeout: 500ms
  idleTimeout: 1h30m
  extraAlpn: [acme-tls/1]
  onNoMatch: alert
  allow: [0.0.0.0/0, "::/0"]
  deny: [192.0.2.1]
  acceptProxyProtocol: [10.0.0.0/8]
  maxConnections: 1000
  maxConnectionsPerClient: 10
  postgres: false
  iapPermissions: [someone]
  authorizedProjects: [something]
  somePlatformField: {any: thing}
---
apiVersion: lowops.manifests.v1
kind: PrivateIngress
metadata: {name: office}
spec:
  listen: ["127.0.0.1:9443"]
  helloTimeout: 10s
  idleTimeout: 0s
  extraAlpn: [postgresql]
  onNoMatch: close
  allow: [10.0.0.0/8]
  deny: [10.0.0.1]
  acceptProxyProtocol: [10.0.0.2]
  maxConnections: 10
  maxConnectionsPerClient: 1
  postgres: true
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: blue, organization: acme, organizational-unit: retail, environment: prod, project: web, namespace: shop}
spec:
  endpoints: [192.0.2.10, "[2001:db8::1]:8443", blue.test]
  ports: {"8443": https, "9443": other}
  balance: leastConnections
  connectTimeout: 1.5s
  proxyProtocol: v2
  healthCheck: {protocol: tls, serverName: blue.test, interval: 10s, timeout: 1s, healthyThreshold: 1, unhealthyThreshold: 5}
  container: {image: blue}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: green, organization: acme}
spec: {healthCheck: {}}
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: shop, organization: acme, organizational-unit: retail, environment: prod, project: web, namespace: shop, public-ingress: default, team: free-label}
target: {cluster: ignored}
spec:
  description: Die Bücherei
  rules:
    - matches: [{sniHost: [shop.test, Bücher.test.], alpn: [h2, acme-tls/1]}]
      action:
        idleTimeout: 30s
        destinations: [{deploymentConfig: blue, port: 9443, weight: 75}, {deploymentConfig: green, weight: 25}]
    - matches: [{sniHost: ["*.shop.test"]}, {noSni: true}]
      action:
        destinations: [{deploymentConfig: blue, weight: 0}, {deploymentConfig: green}]
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: rest, organization: acme, private-ingress: office}
spec:
  rules:
    - matches: [{sniHost: ["*"]}]
      action: {destinations: [{deploymentConfig: green}]}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: api, namespace: dev}
spec: {endpoints: ["192.0.2.20:443"]}
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Route
metadata: {name: api, namespace: dev}
spec:
  contract: {host: api.dev.test, serviceUnitRef: {name: api}, enabled: true, tlsEnabled: true, path: /, runtime: ignored}
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Domain
metadata: {name: api, namespace: dev}
spec:
  contract: {host: api.dev.test, routeRef: {name: api}, tlsStrategy: custom, renewBefore: 720h, mtls: {enforced: true}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: skipped}
