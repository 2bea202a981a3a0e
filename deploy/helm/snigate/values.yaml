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
# How long a Pod that is told to stop serves on, and how long a new one runs before the next is replaced.
# It has to outlast the time that the load balancer needs to notice either.
shutdownDelay: 45s

# The GatewayClass. A second installation names another, and gets a controller name and a Lease of its own.
class: snigate
# Whether the cluster has Gateway API: true, false, or auto. Only with an ingressClass can the chart do without it.
# `helm template` can't look, and takes auto for true.
gatewayApi: auto

# Each port that a Gateway listens on for TLS.
ports: [443]
# Each port that a Gateway listens on for plain TCP, with a TCPRoute. With acceptProxyProtocol, the chart's Gateway has those listeners.
tcpPorts: []
files:
  # A ConfigMap in this namespace with snigate's own manifests, which are served beside the cluster's objects.
  configMap: ""
  # Each TCP port that their ingresses listen on, and that the Service should pass on.
  ports: []
service:
  type: LoadBalancer
  annotations: {}
  # With quic, a second Service takes UDP. It has the annotations above, but for those that name a balancer or its DNS records,
  # and these over them. An empty value leaves one out.
  quicAnnotations: {}
  # Has the one Service take UDP too, so that QUIC gets the address of TCP. The load balancer must support that.
  udp: false

# With Gateway API, any of the next three makes a Gateway in this namespace, which takes routes from every namespace,
# and its ListenerPolicy. Without it they set up the port of the Ingresses.
# The addresses of a load balancer that sends PROXY headers, such as [10.0.0.0/16].
acceptProxyProtocol: []
# Also takes QUIC at each port.
quic: false
# Redirects plain HTTP on port 80 to HTTPS.
http: false

# Serves the Ingresses of this class that have ssl-passthrough, on the first port.
ingressClass: ""
# Makes that IngressClass, unless the cluster has somebody else's of that name. `helm template` can't look.
createIngressClass: true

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
