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
{{ if and (or .Values.http .Values.domains.enabled) (not (has "80" (toStrings .Values.ports))) }}true{{ end }}
{{- end }}
