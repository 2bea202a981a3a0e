# Admission webhooks, such as that of AWS's load balancer controller, refuse an Ingress whose class doesn't exist.
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: snigate}
spec:
  controller: snigate.io/ingress
