apiVersion: v2
name: snigate
description: A TLS passthrough gateway for Gateway API and for Ingresses with ssl-passthrough
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
