# One address for SSH, two public names and one that only the office may reach, with port 80 beside it.

apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: edge}
spec:
  listen: [":443"]
  # Redirects to HTTPS, unless the name's rule has an `httpPort`.
  httpListen: [":80"]
  nonTls:
    deploymentConfig: ssh
    # For SSH clients that wait for the server to speak first.
    afterSilence: 2s
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: sites, public-ingress: edge}
spec:
  rules:
    - matches: [{sniHost: [www.example.com]}]
      action:
        destinations: [{deploymentConfig: www}]

    # This backend runs its own ACME client, so it gets its plain HTTP too.
    - matches: [{sniHost: [cloud.example.com]}]
      action:
        httpPort: 8080
        destinations: [{deploymentConfig: cloud}]

    - matches: [{sniHost: [wiki.example.com]}]
      action:
        # Put the office's network here. It holds on port 80 as well.
        allow: [127.0.8.0/24]
        destinations: [{deploymentConfig: wiki}]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: ssh}
spec:
  endpoints: ["127.0.0.1:22"]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: www}
spec:
  endpoints: ["127.0.0.1:9441"]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: cloud}
spec:
  endpoints: ["127.0.0.1:9442"]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: wiki}
spec:
  endpoints: ["127.0.0.1:9443"]
