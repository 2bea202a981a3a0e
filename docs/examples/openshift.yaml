# The load balancer of an OpenShift cluster, during and after its installation.
#
#   10.0.0.2      this machine, for api and api-int
#   10.0.0.3      this machine, for *.apps
#   10.0.0.10     the bootstrap node
#   10.0.0.11-13  the control plane
#   10.0.0.21-22  the nodes that run a router

# The Kubernetes API.
apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: api}
spec:
  listen: [10.0.0.2:6443]
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: api, public-ingress: api}
spec:
  rules:
    # "*" also takes clients that connect by address, and so send no name.
    - matches: [{sniHost: ["*"]}]
      action:
        destinations:
          - deploymentConfig: api
          # It serves until a node of the control plane is ready. Remove it after the installation.
          - {deploymentConfig: api-bootstrap, standby: true}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: api}
spec:
  endpoints: [10.0.0.11:6443, 10.0.0.12:6443, 10.0.0.13:6443]
  # An API server that is about to stop still accepts connections, and says so only here.
  healthCheck: {protocol: https, path: /readyz, interval: 2s, unhealthyThreshold: 2}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: api-bootstrap}
spec:
  endpoints: [10.0.0.10:6443]
  healthCheck: {protocol: https, path: /readyz, interval: 2s, unhealthyThreshold: 2}
---
# The machine config server. It hands out secrets, so only the nodes' network may reach it.
apiVersion: lowops.manifests.v1
kind: PrivateIngress
metadata: {name: machine-config}
spec:
  listen: [10.0.0.2:22623]
  allow: [10.0.0.0/24]
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: machine-config, private-ingress: machine-config}
spec:
  rules:
    - matches: [{sniHost: ["*"]}]
      action:
        destinations:
          - deploymentConfig: machine-config
          - {deploymentConfig: machine-config-bootstrap, standby: true}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: machine-config}
spec:
  endpoints: [10.0.0.11:22623, 10.0.0.12:22623, 10.0.0.13:22623]
  healthCheck: {interval: 1s}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: machine-config-bootstrap}
spec:
  endpoints: [10.0.0.10:22623]
  healthCheck: {interval: 1s}
---
# Applications, over TLS and plain HTTP.
apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: apps}
spec:
  listen: [10.0.0.3:443]
  httpListen: [10.0.0.3:80]
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: apps, public-ingress: apps}
spec:
  rules:
    - matches: [{sniHost: ["*"]}]
      action:
        # The routers decide what to redirect. Port 80 of a node is used while its port 443 is healthy.
        httpPort: 80
        destinations: [{deploymentConfig: routers}]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: routers}
spec:
  endpoints: [10.0.0.21:443, 10.0.0.22:443]
  balance: sourceHash
  healthCheck: {protocol: http, port: 1936, path: /healthz/ready, interval: 2s, unhealthyThreshold: 2}
