{{- if .Values.domains.injectSidecars }}
{{- if not .Values.domains.enabled }}{{ fail "domains.injectSidecars needs domains.enabled" }}{{ end }}
{{- $name := print (include "snigate.name" .) "-webhook" }}
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}}
spec:
  selector: {{ include "snigate.labels" . }}
  ports:
    - {name: https, port: 443, targetPort: 9443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: {{ $name }}}
webhooks:
  - name: sidecar.snigate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # The gateway fills in caBundle.
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
    # While no replica answers, a Pod that asks for a sidecar is refused, and no other is touched.
    failurePolicy: Fail
    objectSelector:
      matchExpressions: [{key: snigate.io/domain, operator: Exists}]
    matchConditions:
      - name: asks-for-a-sidecar
        expression: >-
          object.metadata.?labels[?'snigate.io/domain'].hasValue() && (oldObject == null ||
          object.metadata.labels[?'snigate.io/domain'] != oldObject.metadata.?labels[?'snigate.io/domain'])
    reinvocationPolicy: IfNeeded
{{- end }}
