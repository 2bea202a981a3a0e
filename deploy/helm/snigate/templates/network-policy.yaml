{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "snigate.metadata" . }}
spec:
  podSelector:
    matchLabels: {{ include "snigate.labels" . }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range include "snigate.listedPorts" . | splitList " " }}
        - {port: {{ . }}}
        {{- if and $.Values.quic (has . (toStrings $.Values.ports)) }}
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
