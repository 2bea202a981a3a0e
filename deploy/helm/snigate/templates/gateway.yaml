{{- if include "snigate.hasGatewayApi" . }}
{{- $name := include "snigate.name" . }}
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata: {name: {{ .Values.class }}}
spec:
  controllerName: {{ include "snigate.controller" . }}
{{- if or .Values.acceptProxyProtocol .Values.quic .Values.http }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {{ include "snigate.metadata" . }}
spec:
  gatewayClassName: {{ .Values.class }}
  listeners:
    {{- range .Values.ports }}
    - name: tls-{{ . }}
      port: {{ . }}
      protocol: TLS
      tls: {mode: Passthrough}
      allowedRoutes:
        namespaces: {from: All}
    {{- end }}
    {{- /* Only a listener of this namespace can have its port take PROXY headers. */}}
    {{- if .Values.acceptProxyProtocol }}
    {{- range .Values.tcpPorts }}
    - name: tcp-{{ . }}
      port: {{ . }}
      protocol: TCP
      allowedRoutes:
        namespaces: {from: All}
    {{- end }}
    {{- end }}
---
apiVersion: snigate.io/v1alpha1
kind: ListenerPolicy
metadata: {{ include "snigate.metadata" . }}
spec:
  targetRefs: [{name: {{ $name }}}]
  acceptProxyProtocol: {{ toJson .Values.acceptProxyProtocol }}
  quic: {{ .Values.quic }}
{{- if .Values.http }}
---
apiVersion: snigate.io/v1alpha1
kind: ListenerPolicy
metadata: {name: {{ $name }}-http, namespace: {{ .Release.Namespace }}}
spec:
  targetRefs: [{name: {{ $name }}, sectionName: tls-{{ first .Values.ports }}}]
  httpListen: [":80"]
{{- end }}
{{- end }}
{{- end }}
