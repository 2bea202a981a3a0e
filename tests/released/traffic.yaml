# What the known traffic of tests/gateway/released/traffic.rs goes through.
- {apiVersion: &v lowops.manifests.v1, kind: PublicIngress, metadata: {name: default}, spec: {deny: 127.0.0.9}}
- {apiVersion: *v, kind: PublicIngress, metadata: {name: hasty}, spec: {listen: $hasty, helloTimeout: 50ms}}
- {apiVersion: *v, kind: PublicIngress, metadata: {name: proxied}, spec: {listen: $proxied, acceptProxyProtocol: 127.0.0.0/8}}
- {apiVersion: *v, kind: PrivateIngress, metadata: {name: narrow}, spec: {listen: $narrow, maxConnectionsPerClient: 1}}
- {apiVersion: *v, kind: DeploymentConfig, metadata: {name: live}, spec: {endpoints: $live}}
- {apiVersion: *v, kind: DeploymentConfig, metadata: {name: dead}, spec: {endpoints: $dead}}
- {apiVersion: *v, kind: DeploymentConfig, metadata: {name: mute}, spec: {endpoints: $mute, connectTimeout: 50ms}}
- {apiVersion: *v, kind: DeploymentConfig, metadata: {name: sick}, spec: {endpoints: $sick, healthCheck: {interval: 100ms, unhealthyThreshold: 1}}}
- {apiVersion: *v, kind: DeploymentConfig, metadata: {name: lost}, spec: {endpoints: "lost.test.:443"}}
- apiVersion: *v
  kind: TlsRoute
  metadata: {name: shop, namespace: dev, public-ingress: default}
  spec:
    rules:
      - {matches: {sniHost: shop.test}, action: {destinations: {deploymentConfig: live, weight: 40}}}
      - {matches: {sniHost: idle.test}, action: {destinations: {deploymentConfig: live}, idleTimeout: 200ms}}
- apiVersion: *v
  kind: TlsRoute
  metadata: {name: broken, public-ingress: default}
  spec:
    rules:
      - {matches: {sniHost: dead.test}, action: {destinations: {deploymentConfig: dead}}}
      - {matches: {sniHost: mute.test}, action: {destinations: {deploymentConfig: mute, weight: 0}}}
      - {matches: {sniHost: sick.test}, action: {destinations: [{deploymentConfig: sick}, {deploymentConfig: lost}]}}
- apiVersion: *v
  kind: TlsRoute
  metadata: {name: held, private-ingress: narrow}
  spec: {rules: {matches: {sniHost: held.test}, action: {destinations: {deploymentConfig: live}}}}
