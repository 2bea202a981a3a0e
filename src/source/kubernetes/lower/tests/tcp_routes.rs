//! TCP listeners and TCPRoutes.

use super::*;

const CONFLICT: &str = "ProtocolConflict";

#[test]
fn a_tcp_listener_shares_its_port_with_no_other() {
    let [tcp, tls, udp, https] = ["TCP", "TLS", "UDP", "HTTPS"].map(|it| json!({"protocol": it}));
    // The listeners of the older Gateway and of the newer, their verdicts, and whether the port forwards.
    let cases = [
        (vec![&tcp, &tls], vec![], vec![CONFLICT; 2], None),
        (vec![&tcp, &tcp], vec![], vec![CONFLICT; 2], None),
        (vec![&tcp, &https], vec![], vec![CONFLICT, "UnsupportedProtocol"], None),
        (vec![&tcp, &udp], vec![], vec![OK, "UnsupportedProtocol"], Some(true)),
        (vec![&tcp], vec![&tls], vec![OK, CONFLICT], Some(true)),
        (vec![&tcp], vec![&tcp], vec![OK, CONFLICT], Some(true)),
        (vec![&tls], vec![&tcp], vec![OK, CONFLICT], Some(false)),
    ];
    for (older, newer, expected, forwards) in cases {
        let [older, newer] = [older, newer].map(|listeners| Vec::from_iter(listeners.into_iter().cloned()));
        let (model, verdicts) = lowered(&[edge(&older), younger(gateway("apps/newer", &newer))]);
        let listeners = verdicts.gateways.iter().flat_map(|gateway| &gateway.listeners);
        assert_eq!(Vec::from_iter(listeners.map(|it| reason(&it.refused))), expected, "{older:?} {newer:?}");
        assert_eq!(model.ingresses.first().map(|it| it.forwards), forwards, "{older:?} {newer:?}");
    }
}

#[test]
fn a_tcp_listener_takes_neither_the_ingresses_port_nor_a_guard_from_them() {
    let office = policy("ListenerPolicy", "infra/edge", json!({"allow": ["10.0.0.0/8"]}));
    for (listeners, is_guarded) in [(vec![tcp(443)], false), (vec![tcp(443), json!({})], true)] {
        let objects = [edge(&listeners), office.clone(), ingress(json!({}))];
        let (model, verdicts) = lowered_with(&objects, with_ingresses());
        assert_eq!(reason(&verdicts.gateways[0].listeners[0].refused), CONFLICT);
        assert!(!model.ingresses[0].forwards);
        assert_eq!(admits(&model.routes[0].rules[0], "192.0.2.1"), !is_guarded);
    }
}

#[test]
fn a_listener_that_is_not_served_takes_no_guard_from_an_older_wildcard() {
    let office = policy("ListenerPolicy", "infra/edge", json!({"allow": ["10.0.0.0/8"]}));
    let own = json!({"hostname": "shop.test"});
    let with_parameters = json!({"spec": {"infrastructure": {"parametersRef": {"name": "any"}}}});
    for tenant in
        [gateway("apps/own", &[own.clone(), tcp(443)]), with(gateway("apps/own", &[own]), with_parameters)]
    {
        let objects =
            [edge(&[json!({"hostname": "*.test"})]), office.clone(), younger(tenant), ingress(json!({}))];
        let (model, _) = lowered_with(&objects, with_ingresses());
        let rule = &model.routes[0].rules[0];
        assert_eq!(["10.0.0.1", "192.0.2.1"].map(|client| admits(rule, client)), [true, false]);
    }
}

#[test]
fn each_kind_of_route_keeps_to_its_own_listeners() {
    let objects = [
        edge(&[json!({}), tcp(5432)]),
        service("apps/web"),
        shop(),
        db(),
        route(json!({})),
        domain(json!({})),
    ];
    let (model, _) = lowered(&objects);
    let served = model.routes.iter().map(|route| (route.id.name(), port(&model, route.ingress)));
    assert_eq!(Vec::from_iter(served), [("shop", 443), ("db", 5432)]);
    assert!(matches!(&model.domains[0].owner, Owner::Route { ingresses, .. } if ingresses.len() == 1));

    let only_tls_routes = with(tcp(5432), json!({"allowedRoutes": {"kinds": [{"kind": "TLSRoute"}]}}));
    let only_its_own = with(tcp(5432), json!({"allowedRoutes": {"namespaces": {"from": "Same"}}}));
    for listener in [json!({}), only_tls_routes, only_its_own] {
        let (model, verdicts) = lowered(&[edge(std::slice::from_ref(&listener)), db()]);
        let verdict = reason(&verdicts.tcp_routes[0].parents[0].refused);
        assert_eq!((verdict, model.routes.len()), ("NotAllowedByListeners", 0), "{listener}");
    }
}

#[test]
fn all_routes_of_a_listener_are_accepted_and_the_oldest_has_it_even_when_closed() {
    let newer = younger(with(db(), json!({"metadata": {"name": "a-newer"}})));
    let waiting = with(db(), json!({"metadata": {"annotations": {REQUIRES_POLICY: "true"}}}));
    for (older, expected) in [(db(), OK), (waiting, "PolicyRequired")] {
        let (mut model, mut verdicts) = lowered(&[edge(&[tcp(5432)]), newer.clone(), older]);
        assert_eq!(Vec::from_iter(model.routes.iter().map(|route| route.id.name())), ["db"]);
        assert_eq!(is_closed(&model.routes[0].rules[0]), expected != OK);
        verdicts.settle(&model.take_as_written());
        let [older, newer] = [0, 1].map(|at| &verdicts.tcp_routes[at].parents[0]);
        assert_eq!([reason(&older.refused), reason(&newer.refused)], [expected, OK]);
        assert!(newer.lost[0].1.contains("the older TCPRoute apps/db"));
        assert_eq!(verdicts.gateways[0].listeners[0].attached_routes, 2);
    }
}

#[test]
fn a_grant_must_name_tcp_routes_and_strict_closes_a_route_without_one() {
    let backends = json!([{"name": "web", "port": 443}, {"name": "web", "namespace": "infra", "port": 443, "weight": 3}]);
    let route = with(db(), json!({"spec": {"rules": [{"backendRefs": backends}]}}));
    for (kind, strict, endpoints) in [("TCPRoute", true, 1), ("TLSRoute", false, 0), ("TLSRoute", true, 0)] {
        let from = json!({"group": GATEWAY_GROUP, "kind": kind, "namespace": "apps"});
        let grant =
            object("ReferenceGrant", "infra/grant", json!({"from": [from], "to": [{"kind": "Service"}]}));
        let services = ["apps/web", "infra/web"].map(|name| [service(name), slice(name)]).concat();
        let objects = [services, vec![edge(&[tcp(5432)]), route.clone(), grant]].concat();
        let (model, _) = lowered_with(&objects, ClusterSettings { strict, ..ClusterSettings::default() });
        assert_eq!(shares(&model), [(1, 1), (3, endpoints)], "{kind}");
        let role = model.routes[0].rules[0].action.destinations()[0].role;
        assert_eq!(role == Role::Drained, strict && endpoints == 0, "{kind}");
    }
}

#[test]
fn a_policy_guards_the_kind_that_it_names_and_closes_a_route_that_it_misses_for_want_of_one() {
    const OFFICE: [bool; 2] = [true, false];
    // The policy's `kind`, whether a TLSRoute has the TCPRoute's name, and whom each route admits.
    let cases = [
        ("TCPRoute", false, vec![OFFICE]),
        ("TCPRoute", true, vec![[true; 2], OFFICE]),
        ("TLSRoute", true, vec![OFFICE, [true; 2]]),
        ("TLSRoute", false, vec![[false; 2]]),
    ];
    for (kind, has_namesake, expected) in cases {
        let fields = json!({"targetRefs": [{"kind": kind, "name": "db"}], "allow": ["10.0.0.0/8"]});
        let mut objects = vec![edge(&[json!({}), tcp(5432)]), db(), policy("RoutePolicy", "apps/db", fields)];
        objects.extend(has_namesake.then(|| tls_route("apps/db", "db.test")));
        let (model, _) = lowered(&objects);
        let admitted =
            model.routes.iter().map(|it| ["10.0.0.1", "192.0.2.1"].map(|ip| admits(&it.rules[0], ip)));
        assert_eq!(Vec::from_iter(admitted), expected, "{kind} {has_namesake}");
    }
}

#[test]
fn a_field_that_needs_reading_never_applies_to_plain_tcp() {
    let guarded = json!({"nonTls": {"deploymentConfig": "web", "allow": ["10.0.0.0/8"]}});
    let to_route = |fields| with(json!({"targetRefs": [{"kind": "TCPRoute", "name": "db"}]}), fields);
    let to_listener = |fields| with(json!({"targetRefs": [{"name": "edge", "sectionName": "tcp"}]}), fields);
    // The policy, whether it gets a warning, and whether it closes the TCPRoute.
    let cases = [
        (policy("ListenerPolicy", "system/edge", with(guarded.clone(), json!({"quic": true}))), false, false),
        (policy("ListenerPolicy", "system/edge", to_listener(json!({"quic": true}))), true, false),
        (policy("ListenerPolicy", "system/edge", to_listener(guarded)), true, true),
        (policy("RoutePolicy", "apps/db", to_route(json!({"httpPort": 80}))), true, false),
        (
            policy("RoutePolicy", "apps/db", to_route(json!({"httpPort": 80, "http": {"paths": ["/a"]}}))),
            true,
            true,
        ),
    ];
    for (policy, is_warned, expected) in cases {
        let mut route = db();
        route["spec"]["parentRefs"][0]["namespace"] = "system".into();
        let gateway = gateway("system/edge", &[tcp(5432), json!({})]);
        let (model, verdicts) =
            lowered(&[gateway, route, service("system/web"), service("apps/web"), policy.clone()]);
        let rules = Vec::from_iter(model.routes.iter().filter(|it| it.ingress == 0).flat_map(|it| &it.rules));
        assert_eq!((rules.len(), model.ingresses[0].listeners.len()), (1, 1), "{policy}");
        assert_eq!((!verdicts.notices().is_empty(), is_closed(rules[0])), (is_warned, expected), "{policy}");
    }
}

fn tcp(port: u16) -> Value {
    json!({"name": "tcp", "protocol": "TCP", "port": port})
}

/// The TCPRoute `apps/db`, on `infra/edge`, to the Service `web`.
fn db() -> Value {
    with(tls_route("apps/db", ""), json!({"kind": "TCPRoute", "spec": {"hostnames": []}}))
}
