# The access log of the known traffic, once the gateway has stopped.
- {time: <time>, durationMs: <integer>, id: <integer>, client: $client, ingress: default, sni: shop.test, alpn: [h2, "hex:610a62"],
   route: dev/shop, rule: 0, deploymentConfig: live, endpoint: $live, outcome: closed, bytesIn: 1200, bytesOut: 5000}
- {outcome: reset, route: dev/shop, bytesIn: 203, bytesOut: 7}
- {outcome: idle_timeout, route: dev/shop, rule: 1, bytesIn: 200, bytesOut: 0, durationMs: <200 to 60000>}
- {outcome: drained, ingress: narrow, route: held, bytesIn: 211, bytesOut: 13}
- {outcome: no_route, sni: other.test, alpn: [], route: null, rule: null, deploymentConfig: null, endpoint: null, reason: <string>, bytesIn: 0, bytesOut: 0}
- {outcome: connect_failed, sni: dead.test, route: broken, rule: 0, bytesIn: 0}
- {outcome: not_tls, sni: null, reason: <string>}
- {outcome: bad_hello, reason: <string>}
- {outcome: hello_too_large, reason: <string>}
- {outcome: hello_timeout, ingress: hasty}
- {outcome: bad_proxy_header, ingress: proxied}
- {outcome: denied, reason: <string>}
- {outcome: over_limit, ingress: narrow}
- ...
