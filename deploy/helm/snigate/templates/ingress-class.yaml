{{- if and .Values.ingressClass (ne (toString .Values.createIngressClass) "false") }}
{{- $live := lookup "networking.k8s.io/v1" "IngressClass" "" .Values.ingressClass }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $live }}
{{- if or (not $live) (and (eq $release .Release.Name) (eq $namespace .Release.Namespace)) }}
# Admission webhooks, such as that of AWS's load balancer controller, refuse an Ingress whose class doesn't exist.
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: {{ quote .Values.ingressClass }}}
spec:
  controller: snigate.io/ingress
{{- end }}
{{- end }}
