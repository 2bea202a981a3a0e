# A seed with every field, and the YAML that config/ doesn't use.
apiVersion: lowops.manifests.v1
kind: PrivateIngress
metadata: {name: default, organization: o, organizational-unit: u, environment: e, project: p}
spec:
  listen: [":1", "127.0.0.1:2", "[::1]:3"]
  helloTimeout: 1s
  idleTimeout: 0s
  extraAlpn: postgresql
  onNoMatch: close
  allow: &networks [10.0.0.0/8, "::ffff:192.0.2.0/120"]
  deny: 10.0.0.1
  acceptProxyProtocol: *networks
  maxConnections: "10"
  maxConnectionsPerClient: 1
  maxRatePerClient: 400/10s
  httpListen: [":4", "127.0.0.1:5"]
  nonTls:
    - {protocol: ssh, deploymentConfig: ssh, port: 22, afterSilence: 500ms, deny: 10.0.0.2}
    - {startsWith: "hex:0501", client: 10.1.0.0/16, refuse: true}
    - {destinations: {deploymentConfig: ssh}, idleTimeout: 1m}
  postgres: yes
  quic: true
  quicIdleTimeout: 1m
  iapPermissions: !include a
...
---
kind: List
items:
  - apiVersion: &version lowops.manifests.v1
    kind: DeploymentConfig
    metadata: &scope {name: db, organization: o, organizational-unit: u, environment: e, project: p}
    spec:
      endpoints: [db.test., "[::1]:5432"]
      ports: {5432: tls}
      balance: sourceHash
      connectTimeout: 1.5s
      retryHello: false
      checksHost: true
      checksClient: false
      quicWithoutProxyProtocol: true
      proxyProtocol: v2
      healthCheck: {protocol: tls, serverName: db.test, interval: 1s, timeout: 1s, healthyThreshold: 1, unhealthyThreshold: 1}
  - apiVersion: *version
    kind: DeploymentConfig
    metadata: {<<: *scope, name: ssh}
    spec:
      endpoints: [192.0.2.1, "192.0.2.2:22"]
      drain: ["192.0.2.2:22"]
      transparent: true
      healthCheck: {protocol: https, serverName: ssh.test, path: /readyz, expect: ok, port: 8443, proxyProtocol: false, lastResort: true}
  - apiVersion: *version
    kind: TlsRoute
    metadata: {<<: *scope, private-ingress: default, namespace: dev}
    spec:
      target: {}
      description: |
        Two lines
        of text.
      rules:
        - matches: [{noSni: true}, {sniHost: [db.bücher.test, "*"], alpn: postgresql}]
          action: {idleTimeout: 1h, destinations: {deploymentConfig: db, port: 5432, weight: 0}}
        - matches: {sniHost: office.test}
          action:
            allow: 10.0.0.0/8
            deny: [10.0.0.1]
            maxConnections: 10
            maxConnectionsPerClient: 2
            maxRatePerClient: 1
            httpPort: 80
            destinations: [{deploymentConfig: ssh}, {deploymentConfig: ssh, port: 1, standby: true}, {deploymentConfig: db, drain: true}]
        - matches: {sniRegex: 'b(\d+)-(443|8443)\.test', client: 10.0.0.0/8}
          action:
            destinations: {deploymentConfig: "home:*.by-name.test"}
            http: {destinations: {deploymentConfig: ssh}, paths: /.well-known/, proxyProtocol: none}
  - apiVersion: *version
    kind: PublicIngress
    metadata: {<<: *scope, name: plain}
    spec: {listen: ":6", forward: {deploymentConfig: ssh, port: 5432}}
  - apiVersion: snigate.io/v1alpha1
    kind: HostMap
    metadata: {<<: *scope, name: home, private-ingress: default}
    spec:
      hosts:
        shop.test: 192.0.2.3:8443
        "*.apps.test": [192.0.2.4, "unix:/run/apps.sock"]
        old.apps.test: {refuse: true}
        "*.by-name.test": {endpoints: "k-${1}.$sni:$1", ports: {443: tls}, reach: [public, 10.0.0.0/8], family: ipv4, nameservers: "127.0.0.1:5353"}
  - apiVersion: networks.blanketops.dev/v1alpha1
    kind: Domain
    metadata: {name: db, namespace: dev}
    spec: {contract: {host: db.bücher.test, routeRef: {name: db}, tlsStrategy: platform, renewBefore: 1h, mtls: {enforced: true}}}
    status: {}
  - apiVersion: networks.blanketops.dev/v1alpha1
    kind: Route
    metadata: {<<: *scope, name: api, public-ingress: default, labels: {ingress: default}}
    spec: {contract: {host: api.test, serviceUnitRef: {name: db}, enabled: true, tlsEnabled: true, path: /, runtime: r, servers: []}}
