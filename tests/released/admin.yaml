# The admin address after the known traffic, one good reload and one refused one.
/status:
  version: $version
  pid: $pid
  ready: true
  time: <time>
  startedAt: <time>
  activeConnections: 2
  connectionLimit: <integer>
  config: {generation: 2, loadedAt: <time>, error: <string>, failedAt: <time>, warnings: [<string>, ...]}
  ingresses:
    - {name: default, listen: [$listen], activeConnections: 1, outcomes: {no_route: 1, no_hello: 1, not_tls: 1, bad_hello: 1, hello_too_large: 1, denied: 1}}
    - {name: narrow, listen: [$narrow], activeConnections: 1, outcomes: {over_limit: 1}}
    - ...
  routeCount: 3
  routes:
    - name: dev/shop
      ingress: default
      activeConnections: 1
      outcomes: {closed: 1, reset: 1, idle_timeout: 1}
      bytesIn: 1803
      bytesOut: 5007
      rules:
        - {matches: [shop.test], destinations: [{deploymentConfig: live, weight: 40, connections: 3}]}
        - {matches: [idle.test], destinations: [{deploymentConfig: live, weight: 100, connections: 1}]}
    - ...
  endpointCount: 5
  endpoints:
    - {deploymentConfig: live, address: $live, state: healthy, activeConnections: 2, error: null}
    - {deploymentConfig: sick, address: $sick, state: unhealthy, activeConnections: 0, error: <string>}
    - {deploymentConfig: lost, address: <string>, state: unresolved, error: <string>}
    - ...
  domainCount: 0
  domains: []
  refused:
    - {time: <time>, id: <integer>, client: <string>, ingress: default, sni: other.test, alpn: [], route: null, rule: null,
       deploymentConfig: null, endpoint: null, outcome: no_route, reason: <string>, bytesIn: 0, bytesOut: 0, durationMs: <integer>}
    - ...
/status?q=held: {routeCount: 3, routes: [{name: held}], endpoints: []}
/status?limit=1: {routeCount: 3, routes: [{name: dev/shop}], endpoints: [{state: <string>}]}
/connections:
  total: 2
  next: null
  connections:
    - {time: <time>, id: <integer>, client: <string>, ingress: narrow, sni: held.test, alpn: [], route: held, rule: 0,
       deploymentConfig: live, endpoint: $live, outcome: null, bytesIn: 211, bytesOut: 13, durationMs: <integer>}
    - {route: dev/shop}
    - ...
/connections?limit=1: {total: 2, connections: [{id: <integer>}], next: <integer>}
/explain?host=held.test&alpn=h2,http/1.1&ingress=narrow:
  {ingress: narrow, sni: held.test, alpn: [h2, http/1.1], route: held, rule: 0, matched: <string>, idleTimeout: 1h, nearest: [],
   destinations: [{deploymentConfig: live, weight: 100, share: 1.0, endpoints: [$live]}]}
/explain?host=other.test: {route: null, rule: null}
