apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata: {name: snigate}
spec:
  controllerName: snigate.io/gateway
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: snigate, namespace: snigate-system}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: snigate}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  # The load balancer has to notice a new Pod before it loses an old one.
  minReadySeconds: 45
  template:
    metadata:
      labels: {app.kubernetes.io/name: snigate}
    spec:
      serviceAccountName: snigate
      # The Service's name would otherwise fill the environment with SNIGATE_* variables.
      enableServiceLinks: false
      # Longer than the sleep and the drain together.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        # Lets it bind port 443 with no capability.
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "0"}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: snigate}
      containers:
        - name: snigate
          image: snigate
          # For Domains, add an issuer: --acme-directory=URL or --builtin-ca.
          args:
            - run
            - --kubernetes
            - --domains=on
            - --publish-service=snigate-system/snigate
            - --workers=2
          # --metrics and --admin, as variables, so that `kubectl exec POD -- snigate status` finds the gateway.
          env:
            - {name: SNIGATE_METRICS, value: ":9901"}
            - {name: SNIGATE_ADMIN, value: "127.0.0.1:9902"}
          ports:
            - {name: tls, containerPort: 443}
            - {name: acme, containerPort: 80}
            - {name: metrics, containerPort: 9901}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          # kube-proxy uses a terminating Pod only while its readiness probe passes, and SIGTERM would fail that.
          # The sleep has to outlast the time that the load balancer needs to notice.
          lifecycle:
            preStop:
              sleep: {seconds: 45}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            # The kernel's socket buffers count against this too.
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: snigate, namespace: snigate-system}
spec:
  type: LoadBalancer
  # Keeps the client's address.
  externalTrafficPolicy: Local
  selector: {app.kubernetes.io/name: snigate}
  # Add each port that a Gateway listens on. Add or remove a UDP port only with `kubectl apply --server-side`:
  # a client-side apply merges ports by number alone, and would replace or remove the TCP port.
  ports:
    - {name: tls, port: 443}
    - {name: acme, port: 80}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: snigate, namespace: snigate-system}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: snigate}
