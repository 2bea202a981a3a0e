{{- /*
A client-side upgrade merges a Service's ports by number alone. So to add or remove UDP 443 would replace or remove TCP 443.
QUIC therefore has a Service of its own, and a Service that has both protocols keeps them.
*/ -}}
{{- $name := include "snigate.name" . }}
{{- $live := lookup "v1" "Service" .Release.Namespace $name }}
{{- $liveNames := list }}
{{- range dig "spec" "ports" list $live }}
{{- $liveNames = append $liveNames .name }}
{{- end }}
{{- $tcp := list }}
{{- $udp := list }}
{{- $isMixed := .Values.service.udp | default false }}
{{- /* A release that has QUIC on and no second Service lists UDP in the first, even if the merge has lost it there. */}}
{{- if and $live (.Capabilities.APIVersions.Has "snigate.io/v1alpha1/ListenerPolicy") }}
{{- $hadQuic := lookup "snigate.io/v1alpha1" "ListenerPolicy" .Release.Namespace $name | dig "spec" "quic" false }}
{{- $isMixed = or $isMixed (and $hadQuic (not (lookup "v1" "Service" .Release.Namespace (print $name "-quic")))) }}
{{- end }}
{{- range .Values.ports }}
{{- $tcp = append $tcp (dict "name" (print "tls-" .) "port" . "protocol" "TCP") }}
{{- $udp = append $udp (dict "name" (print "quic-" .) "port" . "protocol" "UDP") }}
{{- $isMixed = or $isMixed (has (print "quic-" .) $liveNames) }}
{{- end }}
{{- range include "snigate.listedPorts" . | splitList " " }}
{{- if not (has . (toStrings $.Values.ports)) }}
{{- $tcp = append $tcp (dict "name" (print "tcp-" .) "port" (int .) "protocol" "TCP") }}
{{- end }}
{{- end }}
{{- $ports := concat $tcp (ternary $udp list $isMixed) }}
{{- if include "snigate.hasPort80" . }}
{{- $ports = append $ports (dict "name" "http" "port" 80 "protocol" "TCP") }}
{{- end }}
{{- if and $live $isMixed }}
{{- range concat $tcp $udp }}
{{- if not (has .name $liveNames) }}
{{- $patch := toJson (dict "spec" (dict "ports" $ports)) }}
{{- fail (printf "an upgrade can't safely give a Service TCP and UDP at one port. First run: kubectl patch service %s --namespace %s --type merge --patch '%s'" $name $.Release.Namespace $patch) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "snigate.serviceSpec" -}}
type: {{ .Values.service.type }}
{{- if ne .Values.service.type "ClusterIP" }}
# Keeps the client's address.
externalTrafficPolicy: Local
{{- end }}
selector: {{ include "snigate.labels" . }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  {{- include "snigate.serviceSpec" . | nindent 2 }}
  ports: {{ toJson $ports }}
{{- if and .Values.quic (not $isMixed) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-quic
  namespace: {{ .Release.Namespace }}
  {{- /* A load balancer that is internal for TCP has to be so for UDP. But TCP's names must not come to lead to UDP's. */}}
  {{- $annotations := dict }}
  {{- range $key, $value := .Values.service.annotations }}
  {{- if not (regexMatch `^external-dns\.|[-/](load-balancer-name|eip-allocations)$` $key) }}
  {{- $_ := set $annotations $key $value }}
  {{- end }}
  {{- end }}
  {{- range $key, $value := .Values.service.quicAnnotations }}
  {{- $_ := set $annotations $key $value }}
  {{- if or (kindIs "invalid" $value) (eq (toString $value) "") }}
  {{- $_ := unset $annotations $key }}
  {{- end }}
  {{- end }}
  annotations: {{ toJson $annotations }}
spec:
  {{- include "snigate.serviceSpec" . | nindent 2 }}
  ports: {{ toJson $udp }}
{{- end }}
