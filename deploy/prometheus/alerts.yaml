# Example alerts. They assume that the scrape job is named `snigate`.
groups:
  - name: snigate
    rules:
      - alert: SnigateDown
        expr: up{job="snigate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} doesn't answer scrapes"

      - alert: SnigateConfigStale
        expr: snigate_config_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses what is on disk; `snigate status` says why"

      - alert: SnigateRouteFailing
        expr: |
          sum by (instance, ingress, route) (rate(snigate_connections_total{outcome="connect_failed"}[5m]))
            / sum by (instance, ingress, route) (rate(snigate_connections_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of route {{ $labels.route }}'s connections reach no backend"

      - alert: SnigateNoHealthyEndpoint
        expr: snigate_endpoints{state="healthy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment_config }} has no healthy endpoint"

      - alert: SnigateNearFileLimit
        expr: sum by (instance) (snigate_active_connections) / on (instance) snigate_connection_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of the connections that its file limit allows"

      - alert: SnigateOverLimit
        expr: sum by (instance, ingress) (rate(snigate_connections_total{outcome="over_limit"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Ingress {{ $labels.ingress }} is turning connections away at a limit"

      - alert: SnigateAccessLogDropping
        expr: rate(snigate_access_log_dropped_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't write its access log fast enough"

      # Keep the threshold below your shortest renewal window.
      - alert: SnigateCertificateExpiring
        expr: snigate_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.namespace }}/{{ $labels.domain }} has under a week left"

      - alert: SnigateDomainFailed
        expr: snigate_domains{phase="Failed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} failed Domains; `snigate status` says why"

      - alert: SnigateClusterViewStale
        expr: snigate_cluster_view_age_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't follow the Kubernetes API server; `snigate status` says why"

      - alert: SnigateUpgradeFailed
        expr: increase(snigate_upgrades_total{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An upgrade of {{ $labels.instance }} failed in the last hour; its log says why"
