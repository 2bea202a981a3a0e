{{- $name := include "snigate.name" . -}}
{{- /* `--reuse-values` gives an older release no default. */ -}}
{{- $delay := include "snigate.seconds" (.Values.shutdownDelay | default "45s") | int -}}
{{- $lateDelay := include "snigate.flagSeconds" (list . "--shutdown-delay" "0s") | int -}}
{{- /* A drain without a timeout gets an hour. */ -}}
{{- $drain := include "snigate.flagSeconds" (list . "--drain-timeout" "30s") | int | default 3600 -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "snigate.metadata" . }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{ include "snigate.labels" . }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  # The load balancer has to notice a new Pod before it loses an old one.
  minReadySeconds: {{ $delay }}
  progressDeadlineSeconds: {{ add $delay 600 }}
  template:
    metadata:
      labels: {{ include "snigate.labels" . }}
    spec:
      serviceAccountName: {{ $name }}
      # The Service's name would otherwise fill the environment with SNIGATE_* variables.
      enableServiceLinks: false
      # Longer than the sleep and the drain together.
      terminationGracePeriodSeconds: {{ add $delay $lateDelay $drain 5 }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
        # Lets it bind port 443 with no capability.
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "0"}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "snigate.labels" . }}
      containers:
        - name: snigate
          image: {{ include "snigate.image" . }}
          args:
            - run
            - --kubernetes
            - --domains={{ ternary "on" "off" .Values.domains.enabled }}
            - --publish-service={{ .Release.Namespace }}/{{ $name }}
            - --workers={{ .Values.workers }}
            {{- if ne .Values.class "snigate" }}
            - --controller-name={{ include "snigate.controller" . }}
            - --gateway-class={{ .Values.class }}
            {{- end }}
            {{- with .Values.ingressClass }}
            - --ingress-class={{ . }}
            - --ingress-port={{ first $.Values.ports }}
            {{- end }}
            {{- if not (include "snigate.hasGatewayApi" .) }}
            {{- range .Values.acceptProxyProtocol }}
            - {{ print "--ingress-proxy-protocol=" . | quote }}
            {{- end }}
            {{- if .Values.quic }}
            - --ingress-quic
            {{- end }}
            {{- if .Values.http }}
            - --ingress-http-listen=:80
            {{- end }}
            {{- end }}
            {{- range .Values.acceptProxyProtocol }}
            - {{ print "--admin-proxy-protocol=" . | quote }}
            {{- end }}
            {{- if .Values.domains.injectSidecars }}
            - --webhook-listen=:9443
            - --webhook-name={{ $name }}-webhook
            - --sidecar-image={{ include "snigate.image" . }}
            {{- end }}
            {{- range .Values.offload }}
            - {{ print "--offload=" . | quote }}
            {{- end }}
            {{- if (.Values.files).configMap }}
            - --config=/etc/snigate
            {{- end }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          # --metrics and --admin, as variables, so that `kubectl exec POD -- snigate status` finds the gateway.
          env:
            - {name: SNIGATE_METRICS, value: ":9901"}
            - {name: SNIGATE_ADMIN, value: "127.0.0.1:9902"}
          ports:
            - {name: metrics, containerPort: 9901}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          {{- if $delay }}
          # kube-proxy uses a terminating Pod only while its readiness probe passes, and SIGTERM would fail that.
          lifecycle:
            preStop:
              sleep: {seconds: {{ $delay }}}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          {{- if (.Values.files).configMap }}
          # The whole folder: a subPath mount never changes.
          volumeMounts:
            - {name: files, mountPath: /etc/snigate, readOnly: true}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            {{- if .Values.offload }}
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [BPF, PERFMON, NET_ADMIN]}
            {{- else }}
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            {{- end }}
      {{- with (.Values.files).configMap }}
      volumes:
        - name: files
          configMap: {name: {{ quote . }}}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ include "snigate.metadata" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "snigate.labels" . }}
