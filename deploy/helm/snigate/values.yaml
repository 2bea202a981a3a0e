image:
  # Point this at the registry that you pushed the image to.
  repository: snigate
  # Default: the chart's appVersion.
  tag: ""
replicas: 2
workers: 2
resources:
  requests: {cpu: 100m, memory: 128Mi}
  # The kernel's socket buffers count against this too.
  limits: {memory: 1Gi}
# More flags for `snigate run`, such as an issuer for Domains.
args: []

# The GatewayClass. A second installation names another, and gets a controller name and a Lease of its own.
class: snigate

# Each port that a Gateway listens on.
ports: [443]
service:
  type: LoadBalancer
  annotations: {}

# Any of the next three makes a Gateway in this namespace, which takes routes from every namespace, and its ListenerPolicy.
# The addresses of a load balancer that sends PROXY headers, such as [10.0.0.0/16].
acceptProxyProtocol: []
# Also takes QUIC at each port.
quic: false
# Redirects plain HTTP on port 80 to HTTPS.
http: false

# Serves the Ingresses of this class that have ssl-passthrough, on the first port.
ingressClass: ""

domains:
  # This gives the gateway the right to read and write every Secret. It needs the CRDs of Route and Domain.
  enabled: false
  # Gives the sidecar to Pods labelled snigate.io/domain.
  injectSidecars: false

# Interfaces for kernel forwarding, such as [eth0]. The gateway then runs as root with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN.
offload: []

networkPolicy:
  enabled: true
  # Who may reach the metrics port, 9901, besides the node, such as [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}].
  adminFrom: []
