# Lines of `--log-format json`, by the test that causes them. Every line also has the keys under `all`.
all: {timestamp: <time>, level: <string>, message: <string>}
traffic:
  - {level: INFO, version: $version, workers: 2, max_connections: <integer>}
  - {level: INFO, address: $listen}
  - {level: INFO, address: $admin}
  - {level: INFO, generation: 2, routes: 3}
  - {level: WARN, line: <string>}
  - {level: ERROR, line: <string>}
  - {level: ERROR, errors: 1, generation: 2}
  - {level: INFO, client: <string>, ingress: default, sni: other.test, outcome: no_route, reason: <string>}
  - {level: WARN, deployment_config: dead, endpoint: $dead, error: <string>}
  - {level: WARN, deployment_config: sick, endpoint: $sick, error: <string>}
  - {level: WARN, name: <string>, error: <string>}
  - {level: INFO, connections: 2}
  - {level: INFO, connections_cut: 2}
  - ...
flood:
  - {outcome: no_route, suppressed: <integer>}
  - {level: WARN, path: <string>, error: <string>}
  - ...
upgrade:
  - {level: INFO, program: <string>}
  - {level: INFO, pid: $pid}
  - ...
domains:
  - {domain: <string>, phase: <string>, detail: <string>}
  - ...
sidecar:
  - {level: INFO, address: <string>}
  - {level: INFO, folder: <string>}
  - ...
