# The Service `shop` that the manual assumes: nginx, which ends TLS.
apiVersion: v1
kind: ConfigMap
metadata: {name: shop}
data:
  nginx.conf: |
    daemon off; master_process off; pid /tmp/pid; events {}
    http {
      access_log off;
      client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp; uwsgi_temp_path /tmp; scgi_temp_path /tmp;
      server {
        listen 8443 ssl;
        ssl_certificate /tls/tls.crt;
        ssl_certificate_key /tls/tls.key;
        return 200 "shop\n";
      }
    }
---
apiVersion: v1
kind: Pod
metadata: {name: shop, labels: {app: shop}}
spec:
  containers:
    - name: nginx
      image: registry.example.com/nginx:test
      args: [-e, stderr, -c, /config/nginx.conf]
      readinessProbe: {tcpSocket: {port: 8443}}
      volumeMounts: [{name: config, mountPath: /config}, {name: tls, mountPath: /tls}]
  volumes: [{name: config, configMap: {name: shop}}, {name: tls, secret: {secretName: shop}}]
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 443, targetPort: 8443}]
