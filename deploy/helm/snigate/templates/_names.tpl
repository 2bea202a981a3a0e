{{/* The name of an installation's objects. The gateway gives its Lease the same. */}}
{{- define "snigate.name" -}}
{{- if eq .Values.class "snigate" }}snigate{{ else }}snigate-{{ .Values.class }}{{ end -}}
{{- end }}

{{- define "snigate.controller" -}}
snigate.io/{{ if eq .Values.class "snigate" }}gateway{{ else }}gateway-{{ .Values.class }}{{ end -}}
{{- end }}

{{- define "snigate.metadata" -}}
{name: {{ include "snigate.name" . }}, namespace: {{ .Release.Namespace }}}
{{- end }}

{{- define "snigate.labels" -}}
{app.kubernetes.io/name: {{ include "snigate.name" . }}}
{{- end }}

{{- define "snigate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Port 80 is for redirects, and for ACME challenges. */}}
{{- define "snigate.hasPort80" -}}
{{ if and (or .Values.http .Values.domains.enabled) (not (has "80" (include "snigate.listedPorts" . | splitList " "))) }}true{{ end }}
{{- end }}

{{/* The TCP ports that the values list, with spaces between them. `--reuse-values` gives an older release only `ports`. */}}
{{- define "snigate.listedPorts" -}}
{{- $all := concat .Values.ports (.Values.tcpPorts | default list) ((.Values.files).ports | default list) | toStrings -}}
{{- if ne (len $all) (len (uniq $all)) }}{{ fail "a port is listed twice among ports, tcpPorts and files.ports" }}{{ end -}}
{{ join " " $all }}
{{- end }}

{{/* Helm knows kinds only if it has asked a cluster. Not knowing is no reason to drop a Gateway, which may hold guards. */}}
{{- define "snigate.hasGatewayApi" -}}
{{- $kinds := .Capabilities.APIVersions -}}
{{- if kindIs "bool" .Values.gatewayApi -}}
{{- if .Values.gatewayApi }}true{{ else if not .Values.ingressClass }}{{ fail "gatewayApi=false needs an ingressClass" }}{{ end -}}
{{- else if or (not .Values.ingressClass) (not ($kinds.Has "apps/v1/Deployment")) ($kinds.Has "gateway.networking.k8s.io/v1/Gateway") -}}
true
{{- end -}}
{{- end }}

{{/* A duration, such as 1m30s, in whole seconds. */}}
{{- define "snigate.seconds" -}}
{{ toDate "2006-01-02T15:04:05Z07:00" "1970-01-01T00:00:00Z" | mustDateModify . | unixEpoch }}
{{- end }}

{{/* The seconds that `args` give a flag. It takes the chart's root, the flag and its default. */}}
{{- define "snigate.flagSeconds" -}}
{{- $written := join " " (first .).Values.args | regexFind (printf "%s[= ][^ ]+" (index . 1)) -}}
{{ include "snigate.seconds" (regexReplaceAll "^[^= ]+[= ]" $written "" | default (last .)) }}
{{- end }}
