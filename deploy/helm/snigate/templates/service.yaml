apiVersion: v1
kind: Service
metadata:
  name: {{ include "snigate.name" . }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- if ne .Values.service.type "ClusterIP" }}
  # Keeps the client's address.
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{ include "snigate.labels" . }}
  ports:
    {{- range .Values.ports }}
    - {name: tls-{{ . }}, port: {{ . }}, protocol: TCP}
    {{- if $.Values.quic }}
    - {name: quic-{{ . }}, port: {{ . }}, protocol: UDP}
    {{- end }}
    {{- end }}
    {{- if include "snigate.hasPort80" . }}
    - {name: http, port: 80, protocol: TCP}
    {{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "snigate.metadata" . }}
spec:
  podSelector:
    matchLabels: {{ include "snigate.labels" . }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range .Values.ports }}
        - {port: {{ . }}}
        {{- if $.Values.quic }}
        - {port: {{ . }}, protocol: UDP}
        {{- end }}
        {{- end }}
        {{- if include "snigate.hasPort80" . }}
        - {port: 80}
        {{- end }}
        {{- if .Values.domains.injectSidecars }}
        - {port: 9443}
        {{- end }}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: 9901}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
