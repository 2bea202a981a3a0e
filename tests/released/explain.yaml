# What `explain --json ARGS` answers for manifests.yaml and spellings.yaml.
- args: SHOP.test. --alpn http/1.1,h2
  exit: 0
  answer:
    ingress: default
    sni: shop.test
    alpn: [http/1.1, h2]
    route: &shop acme/retail/prod/web/shop/shop
    rule: 0
    matched: <string>
    idleTimeout: 30s
    destinations:
      - {deploymentConfig: acme/retail/prod/web/shop/blue, weight: 75, share: 0.75, endpoints: ["192.0.2.10:9443", "[2001:db8::1]:9443", "blue.test:9443"]}
      - {deploymentConfig: acme/green, weight: 25, share: 0.25, endpoints: ["green:443"]}
    nearest: []
- {args: bücher.test --alpn acme-tls/1, exit: 0, answer: {sni: xn--bcher-kva.test, route: *shop, rule: 0}}
- args: a.b.shop.test
  exit: 0
  answer:
    alpn: []
    route: *shop
    rule: 1
    idleTimeout: 1h30m
    destinations:
      - {weight: 100, share: 0.5, endpoints: ["192.0.2.10:8443", "[2001:db8::1]:8443", "blue.test:8443"]}
      - {weight: 100, share: 0.5}
- {args: "", exit: 0, answer: {sni: null, route: *shop, rule: 1}}
- {args: any.test --ingress office, exit: 0, answer: {ingress: office, route: acme/rest, rule: 0, idleTimeout: 0s, destinations: [{share: 1.0}]}}
- {args: api.dev.test, exit: 0, answer: {route: dev/api, rule: 0, destinations: [{deploymentConfig: dev/api, endpoints: ["192.0.2.20:443"]}]}}
- {args: a.shop.test --scope environment=test, exit: 1, answer: {route: null}}
- args: shop.test
  exit: 1
  answer: {route: null, rule: null, matched: null, idleTimeout: null, destinations: [], nearest: [{route: *shop, rule: 0, reason: <string>}, ...]}
