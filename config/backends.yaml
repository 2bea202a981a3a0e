# Backends end TLS themselves. An endpoint is an IP address or a DNS name.

apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata:
  name: shop
spec:
  endpoints: ["127.0.0.1:9441"]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata:
  name: shop-canary
spec:
  endpoints: ["127.0.0.1:9442"]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata:
  name: shop-legacy
spec:
  endpoints: ["127.0.0.1:9443"]
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata:
  name: apps
spec:
  endpoints: ["127.0.0.1:9444"]
