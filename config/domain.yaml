# A Domain maps its host to its Route's workload, gets the certificate, and is Ready once the
# workload is seen to serve it. It stays Pending until an issuer is named, such as `--builtin-ca`.

apiVersion: networks.blanketops.dev/v1alpha1
kind: Domain
metadata: {name: api, namespace: demo}
spec:
  contract:
    host: api.example.com
    routeRef: {name: api}
    tlsStrategy: custom
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Route
metadata: {name: api, namespace: demo}
spec:
  contract:
    host: api.example.com
    serviceUnitRef: {name: api}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: api, namespace: demo}
spec:
  endpoints: ["127.0.0.1:9445"]
