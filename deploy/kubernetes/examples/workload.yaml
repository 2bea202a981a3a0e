# A plain-text workload behind the sidecar, which mounts its Domain's Secrets and admits one
# namespace's identities. It needs the Gateway in tlsroute.yaml, and an issuer on the gateway.
apiVersion: networks.blanketops.dev/v1alpha1
kind: Route
metadata: {name: api, namespace: default}
spec:
  contract:
    host: api.example.com
    serviceUnitRef: {name: api}
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Domain
metadata: {name: api, namespace: default}
spec:
  contract:
    host: api.example.com
    routeRef: {name: api}
    tlsStrategy: custom
    mtls: {enforced: true}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: default}
spec:
  selector: {app: api}
  ports:
    - {name: https, port: 443, targetPort: tls}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: default}
spec:
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      containers:
        # Yours. It must listen on 127.0.0.1:8080 alone, or others in the cluster can pass the sidecar by.
        - name: api
          image: api
          # The kubelet can't reach 127.0.0.1, so the sidecar probes for it.
          readinessProbe:
            httpGet: {path: /ready, port: 9904}
        - name: sidecar
          image: snigate:0.3.0
          args:
            - sidecar
            - --listen=:8443
            - --forward=127.0.0.1:8080
            - --cert-dir=/tls
            - --client-ca=/identity/ca.crt
            - --allow=spiffe://cluster.local/ns/default/sa/*
            - --probe-listen=:9904
            - '--probe=ready={"httpGet": {"port": 8080, "path": "/healthz"}}'
          ports:
            - {name: tls, containerPort: 8443}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: identity, mountPath: /identity, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      # The pod starts once the gateway has made these.
      volumes:
        - name: tls
          secret: {secretName: api-tls, defaultMode: 0440}
        - name: identity
          secret: {secretName: api-identity, defaultMode: 0440}
