//! Tables from objects, as the API server sends them, to the declared model and the verdicts.

mod tcp_routes;

use std::io;

use serde_json::{Value, json};

use super::{Verdicts, lower};
use crate::model::{Condition, Declared, Guards, HostPort, ListenProtocol, Listener, Owner, Role, Rule};
use crate::net::BindError;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    GATEWAY_GROUP, KubeKind, KubeObject, KubeObjects, StatusFault, TlsRoute,
};
use crate::source::{ClusterSettings, DEFAULT_CONTROLLER as CONTROLLER, IngressSettings};

/// Another program listens here.
const TAKEN_PORT: u16 = 445;
const OK: &str = "ok";
const REQUIRES_POLICY: &str = "snigate.io/requires-policy";

#[test]
fn a_listener_is_served_only_as_tcp_or_tls_passthrough_on_a_free_port() {
    let cases = [
        (json!({}), OK, true),
        (json!({"hostname": "*.shop.test"}), OK, true),
        (json!({"hostname": "a.*.test"}), "UnsupportedValue", false),
        (json!({"tls": {"mode": "Terminate"}}), "UnsupportedValue", false),
        (json!({"protocol": "HTTPS"}), "UnsupportedProtocol", false),
        (json!({"protocol": "UDP"}), "UnsupportedProtocol", false),
        (json!({"protocol": "TCP"}), OK, true),
        (json!({"protocol": "TCP", "hostname": "db.test"}), "UnsupportedValue", false),
        (json!({"port": TAKEN_PORT}), "PortUnavailable", false),
    ];
    for (fields, expected, is_served) in cases {
        let (model, verdicts) = lowered(&[edge(&[fields.clone(), json!({"port": 8443})])]);
        let listeners = &verdicts.gateways[0].listeners;
        assert_eq!([0, 1].map(|at| reason(&listeners[at].refused)), [expected, OK], "{fields}");
        let ports: Vec<_> = model.ingresses.iter().map(|ingress| ingress.listeners[0].addr.port()).collect();
        assert_eq!(ports, if is_served { vec![443, 8443] } else { vec![8443] }, "{fields}");
    }
}

#[test]
fn a_gateway_that_asks_for_what_we_lack_opens_no_port() {
    let cases = [
        (json!({"gatewayClassName": "other"}), None),
        (json!({"infrastructure": {"parametersRef": {"name": "x"}}}), Some(["InvalidParameters", OK])),
        (json!({"addresses": [{"type": "NamedAddress", "value": ""}]}), Some(["UnsupportedAddress", OK])),
        (json!({"addresses": [{"type": "IPAddress", "value": "192.0.2.1"}]}), Some([OK, "AddressNotUsable"])),
    ];
    for (spec, expected) in cases {
        let other = object("GatewayClass", "/other", json!({"controllerName": "example.com/other"}));
        let (model, verdicts) = lowered(&[other, with(open_edge(), json!({"spec": spec}))]);
        let faults = verdicts.gateways.first().map(|it| [reason(&it.refused), reason(&it.address_fault)]);
        assert_eq!((faults, model.ingresses.len()), (expected, 0), "{spec}");
    }
}

#[test]
fn the_older_gateway_keeps_a_hostname_and_port() {
    // The older one's hostname; the newer one's name, hostname and port; whether that is in conflict.
    let cases = [
        (None, "infra/a", None, 443, true),
        (Some("a.test"), "infra/a", Some("a.test"), 443, true),
        (Some("a.test"), "infra/a", Some("a.test"), 444, false),
        (Some("a.test"), "apps/a", Some("b.test"), 443, false),
        (Some("*.test"), "infra/a", Some("a.test"), 443, false),
        (Some("*.test"), "apps/a", Some("a.test"), 443, true),
        (None, "apps/a", Some("a.test"), 443, false),
    ];
    for case @ (held, name, hostname, port, is_conflicted) in cases {
        let newer = gateway(name, &[json!({"hostname": hostname, "port": port})]);
        let (model, verdicts) = lowered(&[edge(&[json!({"hostname": held})]), younger(newer)]);
        let [older, newer] = [0, 1].map(|at| &verdicts.gateways[at].listeners[0]);
        assert_eq!((reason(&older.refused), older.ingress), (OK, Some(0)), "{case:?}");
        let expected = if is_conflicted { ("HostnameConflict", true) } else { (OK, false) };
        assert_eq!((reason(&newer.refused), newer.ingress.is_none()), expected, "{case:?}");
        assert_eq!(model.ingresses.len(), if port == 443 { 1 } else { 2 }, "{case:?}");
    }
}

#[test]
fn a_listener_admits_routes_by_namespace_and_kind() {
    let selector = |selector| json!({"namespaces": {"from": "Selector", "selector": selector}});
    let expression = |operator| {
        selector(json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": ["gold"]}]}))
    };
    // Whether routes of `infra`, the Gateway's own namespace, and of `apps`, which is gold, are admitted.
    let cases = [
        (json!({"namespaces": {"from": "All"}}), [true, true]),
        (json!({"namespaces": {"from": "Same"}}), [true, false]),
        (selector(json!({"matchLabels": {"tier": "gold"}})), [false, true]),
        (selector(json!({})), [true, true]),
        (selector(Value::Null), [false, false]),
        (expression("In"), [false, true]),
        (expression("NotIn"), [true, false]),
        (expression("Exists"), [false, true]),
        (expression("DoesNotExist"), [true, false]),
        (expression("Resembles"), [false, false]),
        (json!({"kinds": [{"kind": "HTTPRoute"}]}), [false, false]),
        (json!({"kinds": [{"kind": "HTTPRoute"}, {"kind": "TLSRoute"}]}), [true, true]),
        (json!({"kinds": [{"group": "example.com", "kind": "TLSRoute"}]}), [false, false]),
    ];
    for (allowed, admitted) in cases {
        for (name, is_admitted) in ["infra/shop", "apps/shop"].into_iter().zip(admitted) {
            let gateway = edge(&[json!({"allowedRoutes": allowed})]);
            let (model, verdicts) = lowered(&[gateway, tls_route(name, "shop.test")]);
            let expected = if is_admitted { (OK, 1) } else { ("NotAllowedByListeners", 0) };
            let verdict = reason(&verdicts.routes[0].parents[0].refused);
            assert_eq!((verdict, model.routes.len()), expected, "{name} {allowed}");
            assert_eq!(verdicts.gateways[0].listeners[0].attached_routes, expected.1, "{name} {allowed}");
        }
    }
}

#[test]
fn a_route_attaches_by_section_port_and_hostname() {
    let gateway = edge(&[
        json!({"name": "all"}),
        json!({"name": "shop", "hostname": "*.shop.test"}),
        json!({"name": "gold", "hostname": "*.gold.test", "port": 444}),
    ]);
    let cases: [(Value, &str, Option<&str>, &[&str]); 11] = [
        (json!({}), "a.test", Some(OK), &["443 a.test"]),
        (json!({}), "x.shop.test", Some(OK), &["443 x.shop.test"]),
        (json!({}), "x.gold.test", Some(OK), &["443 x.gold.test", "444 x.gold.test"]),
        (json!({"port": 444}), "*.test", Some(OK), &["444 *.gold.test"]),
        // The name belongs to the more specific listener.
        (json!({"sectionName": "all"}), "x.shop.test", Some(OK), &[]),
        (json!({"sectionName": "shop"}), "a.test", Some("NoMatchingListenerHostname"), &[]),
        (json!({"sectionName": "shop"}), "shop.test", Some("NoMatchingListenerHostname"), &[]),
        (json!({"sectionName": "none"}), "a.test", Some("NoMatchingParent"), &[]),
        (json!({"sectionName": "gold", "port": 443}), "x.gold.test", Some("NoMatchingParent"), &[]),
        (json!({"namespace": null}), "a.test", None, &[]),
        (json!({"kind": "Service"}), "a.test", None, &[]),
    ];
    for (fields, hostname, expected, names) in cases {
        let mut route = tls_route("apps/shop", hostname);
        let parent = &mut route["spec"]["parentRefs"][0];
        *parent = with(parent.take(), fields.clone());
        let (model, verdicts) = lowered(&[gateway.clone(), route]);
        let verdict = verdicts.routes[0].parents.first().map(|parent| reason(&parent.refused));
        assert_eq!(verdict, expected, "{fields} {hostname}");
        let served = model.routes.iter().flat_map(|route| {
            let port = port(&model, route.ingress);
            route.rules[0].hello_matches()[0].names.iter().map(move |name| format!("{port} {name}"))
        });
        assert_eq!(served.collect::<Vec<_>>(), names, "{fields} {hostname}");
    }
}

#[test]
fn of_routes_that_come_to_one_name_the_most_specific_and_then_the_oldest_is_first() {
    let (model, _) = lowered(&[
        edge(&[json!({"hostname": "x.shop.test"})]),
        tls_route("apps/a-widest", "*.test"),
        tls_route("apps/b-wide", "*.shop.test"),
        younger(tls_route("apps/c-young", "x.shop.test")),
        tls_route("apps/e-old", "x.shop.test"),
        tls_route("apps/d-old", "x.shop.test"),
    ]);
    let order: Vec<_> = model.routes.iter().map(|route| route.id.name()).collect();
    assert_eq!(order, ["d-old", "e-old", "c-young", "b-wide", "a-widest"]);
}

#[test]
fn a_service_in_another_namespace_needs_a_grant_that_fits() {
    let cases = [
        ("infra/grant", json!({}), json!({}), true),
        ("infra/grant", json!({}), json!({"name": "web"}), true),
        ("infra/grant", json!({}), json!({"name": "other"}), false),
        ("infra/grant", json!({}), json!({"kind": "Secret"}), false),
        ("infra/grant", json!({}), json!({"group": "example.com"}), false),
        ("infra/grant", json!({"namespace": "other"}), json!({}), false),
        ("infra/grant", json!({"kind": "HTTPRoute"}), json!({}), false),
        ("infra/grant", json!({"group": "example.com"}), json!({}), false),
        ("apps/grant", json!({}), json!({}), false),
    ];
    for (name, from, to, is_permitted) in cases {
        let from = with(json!({"group": GATEWAY_GROUP, "kind": "TLSRoute", "namespace": "apps"}), from);
        let to = with(json!({"group": "", "kind": "Service"}), to);
        let grant = object("ReferenceGrant", name, json!({"from": [from], "to": [to]}));
        let route = route_to(json!([{"name": "web", "namespace": "infra", "port": 443}]));
        let (model, verdicts) =
            lowered(&[open_edge(), service("infra/web"), slice("infra/web"), grant.clone(), route]);
        let expected = if is_permitted { (OK, vec![(1, 1)]) } else { ("RefNotPermitted", vec![(1, 0)]) };
        assert_eq!((reason(&verdicts.routes[0].unresolved), shares(&model)), expected, "{grant}");
    }
}

#[test]
fn a_broken_backend_keeps_its_share_and_has_no_endpoints() {
    // The second backend, beside a good one of weight 1; then each share's weight and number of endpoints.
    let cases = [
        (json!({}), OK, vec![(1, 1), (1, 1)]),
        (json!({"weight": 3}), OK, vec![(1, 1), (3, 1)]),
        (json!({"weight": 0}), OK, vec![(1, 1), (0, 1)]),
        (json!({"name": "gone", "weight": 3}), "BackendNotFound", vec![(1, 1), (3, 0)]),
        (json!({"name": "gone", "weight": 0}), "BackendNotFound", vec![(1, 1), (0, 0)]),
        (json!({"port": 444}), "BackendNotFound", vec![(1, 1), (1, 0)]),
        (json!({"port": 53}), "BackendNotFound", vec![(1, 1), (1, 0)]),
        (json!({"kind": "Bucket"}), "InvalidKind", vec![(1, 1), (1, 0)]),
        (json!({"group": "example.com"}), "InvalidKind", vec![(1, 1), (1, 0)]),
        (json!({"name": "alias"}), "InvalidKind", vec![(1, 1), (1, 0)]),
        (json!({"namespace": "infra"}), "RefNotPermitted", vec![(1, 1), (1, 0)]),
    ];
    for (fields, fault, expected) in cases {
        let good = json!({"name": "web", "port": 443});
        let route = route_to(json!([good, with(good.clone(), fields.clone())]));
        let alias = with(service("apps/alias"), json!({"spec": {"type": "ExternalName"}}));
        let (model, verdicts) = lowered(&[open_edge(), service("apps/web"), slice("apps/web"), alias, route]);
        assert_eq!((reason(&verdicts.routes[0].unresolved), shares(&model)), (fault, expected), "{fields}");
    }
}

#[test]
fn endpoints_are_the_ready_addresses_at_the_port_of_the_same_name() {
    let endpoint = |address, ready: Option<bool>| json!({"endpoints": [{"addresses": [address], "conditions": {"ready": ready}}]});
    let elsewhere = |metadata: Value| with(endpoint("10.0.0.2", None), json!({"metadata": metadata}));
    // How a second slice differs from the first, and what it adds. An address in both counts once.
    let cases = [
        (json!({}), None),
        (endpoint("10.0.0.2", Some(true)), Some("10.0.0.2:8443")),
        (endpoint("10.0.0.2", None), Some("10.0.0.2:8443")),
        (endpoint("10.0.0.2", Some(false)), None),
        (endpoint("pod.example.com", Some(true)), None),
        (json!({"endpoints": [{"addresses": ["10.0.0.2", "10.0.0.3"]}]}), Some("10.0.0.2:8443")),
        (json!({"endpoints": null, "ports": null}), None),
        (json!({"ports": [{"name": "https", "port": 9443}]}), Some("10.0.0.1:9443")),
        (json!({"ports": [{"name": "other", "port": 443}]}), None),
        (json!({"ports": [{"name": "https", "port": 9443, "protocol": "UDP"}]}), None),
        (json!({"ports": [{"name": "https"}]}), None),
        (elsewhere(json!({"namespace": "infra"})), None),
        (elsewhere(json!({"labels": {"kubernetes.io/service-name": "other"}})), None),
    ];
    for (fields, added) in cases {
        let second = with(with(slice("apps/web"), json!({"metadata": {"name": "second"}})), fields.clone());
        let (model, _) = lowered(&[open_edge(), service("apps/web"), slice("apps/web"), second, shop()]);
        let backend = &model.routes[0].rules[0].action.destinations()[0].backend;
        let expected = ["10.0.0.1:8443"].into_iter().chain(added).map(|text| text.parse().unwrap());
        assert_eq!(model.endpoints.of(&backend.id).to_vec(), expected.collect::<Vec<HostPort>>(), "{fields}");
    }
}

#[test]
fn a_domain_is_owned_by_its_route_or_else_its_tls_route() {
    let unattached = with(shop(), json!({"spec": {"parentRefs": []}}));
    // The objects beside it, its owner, and the kind that its ownerReference names.
    let cases = [
        (vec![], "absent", None),
        (vec![route(json!({}))], "Route to web:443", Some("Route")),
        (vec![route(json!({})), shop()], "Route to web:443", Some("Route")),
        (vec![route(json!({"enabled": false})), shop()], "absent", Some("Route")),
        (vec![route(json!({"host": "other.test"}))], "unusable", Some("Route")),
        (vec![route(json!({"path": "/api"}))], "unusable", Some("Route")),
        (vec![route(json!({"serviceUnitRef": {"name": "gone"}}))], "unusable", Some("Route")),
        (vec![route(json!({"serviceUnitRef": 7}))], "unusable", Some("Route")),
        (vec![shop()], "TLSRoute shop", Some("TLSRoute")),
        (vec![unattached], "absent", Some("TLSRoute")),
        (vec![tls_route("apps/renamed", "shop.test")], "absent", None),
        (vec![tls_route("infra/shop", "shop.test")], "absent", None),
    ];
    for (others, expected, reference) in cases {
        let (model, verdicts) =
            lowered(&[&[open_edge(), service("apps/web"), domain(json!({}))][..], &others].concat());
        assert_eq!(owner(&model), expected, "{others:?}");
        let kind = verdicts.domains[0].owner.as_ref().map(|owner| owner.kind.as_str());
        assert_eq!(kind, reference, "{others:?}");
    }
}

#[test]
fn a_domain_is_served_by_the_listeners_that_admit_it() {
    let closed = json!({"allowedRoutes": {"namespaces": {"from": "Same"}}});
    let closer = with(closed.clone(), json!({"hostname": "shop.test"}));
    let unrelated = json!({"port": 444, "hostname": "*.example"});
    // The listeners of `edge` and of a newer Gateway, whether the host was granted before, and the ports.
    let cases = [
        (vec![json!({}), json!({"port": 444})], None, false, vec![443, 444]),
        (vec![json!({"hostname": "*.test"}), unrelated], None, false, vec![443]),
        (vec![closed], None, false, vec![]),
        (vec![json!({}), closer.clone()], None, true, vec![]),
        (vec![json!({})], Some(closer.clone()), false, vec![]),
        (vec![json!({})], Some(closer), true, vec![443]),
    ];
    for (own, newer, on_record, expected) in cases {
        let newer = younger(gateway("infra/newer", newer.as_slice()));
        let domain = if on_record { granted(domain(json!({}))) } else { domain(json!({})) };
        let (model, _) = lowered(&[edge(&own), newer.clone(), service("apps/web"), route(json!({})), domain]);
        let ports: Vec<_> = match &model.domains[0].owner {
            Owner::Route { ingresses, .. } => ingresses.iter().map(|(at, _)| port(&model, *at)).collect(),
            _ => Vec::new(),
        };
        assert_eq!((ports, model.domains[0].on_record), (expected, on_record), "{own:?} {newer}");
    }
}

#[test]
fn a_domain_with_a_mistake_still_holds_its_host() {
    let enforced = |fields| domain(with(json!({"mtls": {"enforced": true}}), fields));
    // The Domain, what its verdict names, and whether it counts as enforced.
    let cases = [
        (domain(json!({"tlsStrategy": "other"})), "tlsStrategy", false),
        (enforced(json!({"tlsStrategy": "other"})), "tlsStrategy", true),
        (enforced(json!({"renewBefore": "30d"})), "renewBefore", true),
        (granted(enforced(json!({"host": "not a host"}))), "host", true),
        (granted(domain(json!({"mtls": "yes"}))), "can't be read", true),
    ];
    for (object, cause, is_enforced) in cases {
        let (model, verdicts) = lowered(&[open_edge(), shop(), object.clone()]);
        assert!(verdicts.domains[0].invalid.as_ref().is_some_and(|why| why.contains(cause)), "{object}");
        let domain = &model.domains[0].domain;
        assert_eq!((domain.host.as_str(), domain.mtls), ("shop.test", is_enforced), "{object}");
        assert_eq!(owner(&model), "unusable", "{object}");
    }
}

#[test]
fn an_object_that_may_require_a_policy_is_closed_until_one_is_accepted() {
    let cases = [
        ("annotations", REQUIRES_POLICY, "true", true),
        ("annotations", REQUIRES_POLICY, "false", false),
        ("annotations", REQUIRES_POLICY, "False", true),
        ("annotations", REQUIRES_POLICY, "no", true),
        ("annotations", REQUIRES_POLICY, "", true),
        ("annotations", "snigate.io/require-policy", "true", true),
        ("annotations", "snigate.io/requiresPolicy", "false", true),
        ("annotations", "snigate.dev/requires-policy", "true", true),
        ("annotations", "requires-policy", "true", true),
        ("labels", REQUIRES_POLICY, "true", true),
        ("annotations", "example.com/requires-policy", "true", false),
        ("labels", "snigate.io/class", "snigate", false),
    ];
    for (place, key, value, is_required) in cases {
        let marked = |object| with(object, json!({"metadata": {place: {key: value}}}));
        let targets = [
            ([open_edge(), marked(shop())], "RoutePolicy", "apps/shop"),
            ([marked(open_edge()), shop()], "ListenerPolicy", "infra/edge"),
        ];
        for (objects, kind, target) in targets {
            let is_closed =
                |policies: &[Value]| is_closed(&lowered(&[&objects, policies].concat()).0.routes[0].rules[0]);
            assert_eq!(is_closed(&[]), is_required, "{kind} {key}: {value}");
            let invalid = policy(kind, target, json!({"idleTimeout": "soon"}));
            assert_eq!(is_closed(&[invalid]), is_required, "{kind} {key}");
            assert!(!is_closed(&[policy(kind, target, json!({"idleTimeout": "1m"}))]), "{kind} {key}");
        }
    }
}

#[test]
fn each_listener_of_a_gateway_that_requires_a_policy_needs_one() {
    let gateway = edge(&[json!({"name": "a"}), json!({"name": "b", "port": 444})]);
    let gateway = with(gateway, json!({"metadata": {"annotations": {REQUIRES_POLICY: "true"}}}));
    let only_a = json!({"targetRefs": [{"name": "edge", "sectionName": "a"}]});
    let policy = policy("ListenerPolicy", "infra/edge", only_a);
    let (mut model, mut verdicts) = lowered(&[gateway, policy, shop()]);
    assert_eq!([0, 1].map(|at| is_closed(&model.routes[at].rules[0])), [false, true]);
    verdicts.settle(&model.take_as_written());
    let parent = &verdicts.routes[0].parents[0];
    assert_eq!(reason(&parent.refused), OK);
    assert_eq!(parent.lost[0].0, "ListenerClosed");
}

#[test]
fn only_the_annotation_that_is_read_makes_a_route_another() {
    let read = |annotations| {
        let route = with(shop(), json!({"metadata": {"annotations": annotations}}));
        of_kind::<TlsRoute>(&[route]).into_values().next().unwrap()
    };
    assert!(read(json!({})).is_equivalent(&read(json!({"example.com/owner": "me"}))));
    assert!(!read(json!({})).is_equivalent(&read(json!({REQUIRES_POLICY: "true"}))));
}

#[test]
fn a_setting_that_guards_something_is_never_just_ignored() {
    let peers = |network| json!({"acceptProxyProtocol": [network]});
    let own = gateway("system/edge", &[json!({"hostname": "own.test"})]);
    // The policy of the gateway's own namespace, that of `infra`, and whether that closes the listener in `infra`.
    let cases = [
        (json!({}), peers("10.0.0.0/8"), true),
        (peers("0.0.0.0/0"), peers("10.0.0.0/8"), true),
        (peers("10.0.0.0/8"), peers("10.0.0.0/8"), false),
        (json!({}), json!({"nonTls": {"deploymentConfig": "web", "allow": ["10.0.0.0/8"]}}), true),
        (json!({}), json!({"nonTls": {"deploymentConfig": "web"}}), false),
        (
            json!({}),
            json!({"nonTls": [{"protocol": "ssh", "destinations": [{"deploymentConfig": "web"}]}]}),
            false,
        ),
        (
            json!({}),
            json!({"nonTls": [{"protocol": "ssh", "refuse": true}, {"deploymentConfig": "web"}]}),
            true,
        ),
        (
            json!({}),
            json!({"nonTls": [{"destinations": [{"deploymentConfig": "web", "allow": ["::1"]}]}]}),
            true,
        ),
        (json!({}), json!({"postgres": true}), false),
        (json!({}), json!({"allow": null}), true),
    ];
    for (of_own, of_infra, expected) in cases {
        let (model, _) = lowered(&[
            open_edge(),
            younger(own.clone()),
            policy("ListenerPolicy", "system/edge", of_own),
            policy("ListenerPolicy", "infra/edge", of_infra.clone()),
            shop(),
        ]);
        assert_eq!(is_closed(&model.routes[0].rules[0]), expected, "{of_infra}");
    }
}

#[test]
fn a_route_is_closed_if_its_refusal_or_its_paths_are_lost() {
    let older = policy("RoutePolicy", "apps/shop", json!({"httpPort": 80}));
    let cases = [
        (json!({"refuse": true}), true),
        (json!({"refuse": false}), false),
        (json!({"httpPort": 80, "http": {"paths": ["/public/"]}}), true),
        (json!({"httpPort": 80, "http": {"proxyProtocol": "v2"}}), true),
        (json!({"httpPort": 81}), false),
    ];
    for (fields, expected) in cases {
        let newer =
            with(policy("RoutePolicy", "apps/shop", fields.clone()), json!({"metadata": {"name": "z"}}));
        let (model, _) = lowered(&[open_edge(), shop(), older.clone(), newer]);
        assert!(model.routes[0].rules.iter().all(|rule| is_closed(rule) == expected), "{fields}");
    }
}

#[test]
fn a_guarded_entry_of_non_tls_never_stands_behind_a_wider_one() {
    let ssh = json!({"protocol": "ssh", "deploymentConfig": "web", "allow": ["10.0.0.0/8"]});
    let rest = json!({"deploymentConfig": "web"});
    for (entries, is_accepted) in [([&ssh, &rest], true), ([&rest, &ssh], false)] {
        let policy = policy("ListenerPolicy", "system/edge", json!({"nonTls": entries}));
        let (model, verdicts) =
            lowered(&[gateway("system/edge", &[json!({})]), service("system/web"), policy]);
        assert_eq!(verdicts.listener_policies[0].targets[0] == Some(Ok(())), is_accepted);
        assert_eq!(model.routes.len(), usize::from(is_accepted));
    }
}

#[test]
fn a_policys_family_picks_the_endpoints_of_a_dual_stack_service() {
    let ipv6 = json!({"metadata": {"name": "ipv6"}, "endpoints": [{"addresses": ["fd00::1"]}]});
    let slices = [slice("apps/web"), with(slice("apps/web"), ipv6)];
    let cases = [
        (Value::Null, 2, Some("10.0.0.1:8443")),
        ("ipv6".into(), 2, Some("[fd00::1]:8443")),
        ("ipv6".into(), 1, None),
    ];
    for (family, count, expected) in cases {
        let policy = policy("BackendPolicy", "apps/web", json!({"family": family}));
        let (model, _) =
            lowered(&[&[open_edge(), service("apps/web"), shop(), policy], &slices[..count]].concat());
        let backend = &model.routes[0].rules[0].action.destinations()[0].backend;
        let expected: Vec<HostPort> = expected.iter().map(|text| text.parse().unwrap()).collect();
        assert_eq!(model.endpoints.of(&backend.id).to_vec(), expected, "{family}");
    }
}

#[test]
fn guards_for_other_protocols_hold_or_close_the_way() {
    let non_tls = |guards| json!({"nonTls": with(json!({"deploymentConfig": "ssh"}), guards)});
    let office = || json!({"allow": ["10.0.0.0/8"]});
    // The guards of the port's first Gateway and of its second, and whether the office and an outsider get in.
    let cases = [
        (office(), office(), [true, false]),
        (office(), json!({}), [true, false]),
        (json!({}), office(), [false; 2]),
    ];
    for (first, second, expected) in cases {
        let (model, _) = lowered(&[
            gateway("system/a", &[json!({"hostname": "a.test"})]),
            gateway("system/b", &[json!({"hostname": "b.test"})]),
            policy("ListenerPolicy", "system/a", non_tls(first)),
            policy("ListenerPolicy", "system/b", non_tls(second)),
            service("system/ssh"),
        ]);
        let rule = &model.routes[0].rules[0];
        assert!(matches!(rule.condition, Condition::OtherProtocol(_)));
        assert_eq!(["10.0.0.1", "192.0.2.1"].map(|client| admits(rule, client)), expected);
    }
}

#[test]
fn an_entry_with_client_shadows_only_its_own_clients() {
    let entry = |fields| with(json!({"deploymentConfig": "ssh"}), fields);
    let from = |clients| entry(json!({"client": [clients]}));
    for (entries, is_served) in [
        ([from("10.0.0.0/8"), entry(json!({"allow": ["192.0.2.0/24"]}))], true),
        ([from("10.1.0.0/16"), from("10.0.0.0/8")], true),
        ([from("10.0.0.0/8"), from("10.1.0.0/16")], false),
        ([entry(json!({})), from("10.0.0.0/8")], false),
    ] {
        let (model, _) = lowered(&[
            gateway("system/a", &[json!({})]),
            policy("ListenerPolicy", "system/a", json!({"nonTls": entries})),
            service("system/ssh"),
        ]);
        assert_eq!(!model.routes.is_empty(), is_served, "{entries:?}");
    }
}

#[test]
fn a_backend_is_never_dialled_without_the_clients_address_that_its_policy_asks_for() {
    let cases = [
        (json!({"proxyProtocol": "v2"}), OK),
        (json!({"proxyProtocol": "v2", "quic": true}), "BackendNotFound"),
        (json!({"proxyProtocol": "v2", "quic": true, "quicWithoutProxyProtocol": true}), OK),
        (json!({"transparent": true}), "BackendNotFound"),
        (json!({"connectTimeout": "soon"}), OK),
    ];
    for (fields, expected) in cases {
        let policy = policy("BackendPolicy", "apps/web", fields.clone());
        let (_, verdicts) = lowered(&[open_edge(), service("apps/web"), shop(), policy]);
        assert_eq!(reason(&verdicts.routes[0].unresolved), expected, "{fields}");
    }
}

#[test]
fn an_ingress_is_guarded_by_its_annotations_and_closed_by_a_slip_in_one() {
    // Whether the office and an outsider get in.
    let cases = [
        ("nginx.ingress.kubernetes.io/whitelist-source-range", "10.0.0.0/8, ::1", [true, false]),
        ("nginx.ingress.kubernetes.io/denylist-source-range", "10.0.0.1", [false, true]),
        ("nginx.ingress.kubernetes.io/limit-connections", "5", [true; 2]),
        ("nginx.ingress.kubernetes.io/limit-connections", "0", [true; 2]),
        ("nginx.ingress.kubernetes.io/limit-connections", "-1", [true; 2]),
        ("nginx.ingress.kubernetes.io/limit-rps", "0", [true; 2]),
        ("nginx.ingress.kubernetes.io/limit-rpm", "0", [true; 2]),
        ("nginx.ingress.kubernetes.io/limit-rps", "1", [false; 2]),
        ("nginx.ingress.kubernetes.io/enable-modsecurity", "False", [true; 2]),
        ("nginx.ingress.kubernetes.io/enable-modsecurity", "True", [false; 2]),
        ("nginx.ingress.kubernetes.io/auth-secret", "0", [false; 2]),
        ("nginx.ingress.kubernetes.io/proxy-body-size", "1m", [true; 2]),
        ("nginx.ingress.kubernetes.io/limit-connections", "many", [false; 2]),
        ("nginx.ingress.kubernetes.io/allowlist-source-range", "", [false; 2]),
        ("nginx.ingress.kubernetes.io/whitelist-sourcerange", "10.0.0.0/8", [false; 2]),
        ("ingress.kubernetes.io/whitelist-source-range", "10.0.0.0/8", [false; 2]),
        (REQUIRES_POLICY, "true", [false; 2]),
    ];
    for (key, value, expected) in cases {
        let (model, _) = lowered_with(&[ingress(json!({key: value})), service("apps/web")], with_ingresses());
        let rule = &model.routes[0].rules[0];
        assert_eq!(["10.0.0.1", "192.0.2.1"].map(|client| admits(rule, client)), expected, "{key}: {value}");
        let limit = rule.action.guards.as_ref().and_then(|guards| guards.max_connections_per_client);
        assert_eq!(limit, (value == "5").then_some(5));
    }
}

#[test]
fn strict_refuses_and_closes_each_object_that_has_a_warning() {
    let too_often = json!({"healthCheck": {"interval": "1ms"}});
    let to_infra = route_to(json!([{"name": "web", "namespace": "infra", "port": 443}]));
    let from = json!({"group": GATEWAY_GROUP, "kind": "TLSRoute", "namespace": "apps"});
    let grant = object("ReferenceGrant", "infra/grant", json!({"from": [from], "to": [{"kind": "Service"}]}));
    let cases = [
        ("Ingress", vec![ingress(json!({"nginx.ingress.kubernetes.io/proxy-body-size": "1m"}))]),
        ("TLSRoute", vec![route_to(json!([{"name": "web", "port": 443}, {"name": "gone", "port": 443}]))]),
        ("RoutePolicy", vec![to_infra, grant, policy("RoutePolicy", "apps/shop", json!({"httpPort": 80}))]),
        ("ListenerPolicy", vec![shop(), policy("ListenerPolicy", "infra/edge", json!({"postgres": true}))]),
        ("BackendPolicy", vec![shop(), policy("BackendPolicy", "apps/web", too_often)]),
    ];
    for (kind, objects) in cases {
        let standing =
            [open_edge(), service("apps/web"), slice("apps/web"), service("infra/web"), slice("infra/web")];
        for strict in [false, true] {
            let settings = ClusterSettings { strict, ..with_ingresses() };
            let (model, verdicts) = lowered_with(&[&standing[..], &objects].concat(), settings);
            let rule = &model.routes[0].rules[0];
            let mut open = rule.action.destinations().iter().filter(|to| to.role != Role::Drained);
            let is_served = !is_closed(rule) && open.any(|to| !model.endpoints.of(&to.backend.id).is_empty());
            assert_eq!(is_served, !strict, "{kind}");
            let notices = verdicts.notices();
            let mut own =
                notices.iter().filter(|notice| notice.about.kind.as_deref() == Some(kind)).peekable();
            assert!(own.peek().is_some(), "{kind}");
            assert_eq!(own.any(|notice| notice.reason == "Strict"), strict, "{kind}");
        }
    }
}

fn is_closed(rule: &Rule) -> bool {
    rule.action.effective_guards().is_some_and(|guards| *guards == Guards::closed())
}

fn admits(rule: &Rule, client: &str) -> bool {
    rule.action.effective_guards().is_none_or(|guards| guards.admits(client.parse().unwrap()))
}

fn with_ingresses() -> ClusterSettings {
    let ingresses = IngressSettings { class: "nginx".to_owned(), port: 443, ..IngressSettings::default() };
    ClusterSettings { ingresses: Some(ingresses), ..ClusterSettings::default() }
}

fn lowered(objects: &[Value]) -> (Declared, Verdicts) {
    lowered_with(objects, ClusterSettings::default())
}

/// Lowers `objects` beside our GatewayClass and the namespaces `infra` and `apps`. The gateway's own is `system`.
fn lowered_with(objects: &[Value], settings: ClusterSettings) -> (Declared, Verdicts) {
    let settings = ClusterSettings { controller: CONTROLLER.into(), namespace: "system".into(), ..settings };
    let standing = [
        object("GatewayClass", "/snigate", json!({"controllerName": CONTROLLER})),
        object("Namespace", "/infra", json!({})),
        with(object("Namespace", "/apps", json!({})), json!({"metadata": {"labels": {"tier": "gold"}}})),
    ];
    let all = [&standing, objects].concat();
    let cluster = ClusterSnapshot {
        classes: of_kind(&all),
        gateways: of_kind(&all),
        tls_routes: of_kind(&all),
        tcp_routes: of_kind(&all),
        tcp_fault: None,
        grants: of_kind(&all),
        services: of_kind(&all),
        slices: of_kind(&all),
        namespaces: of_kind(&all),
        routes: of_kind(&all),
        domains: of_kind(&all),
        ingresses: of_kind(&all),
        listener_policies: of_kind(&all),
        route_policies: of_kind(&all),
        backend_policies: of_kind(&all),
    };
    let can_listen = |Listener { addr, protocol }| match (addr.port(), protocol) {
        (TAKEN_PORT, ListenProtocol::Tls | ListenProtocol::Http) => {
            Err(BindError { addr, cause: io::ErrorKind::AddrInUse.into() })
        }
        _ => Ok(()),
    };
    let mut model = Declared::default();
    let verdicts = lower(&cluster, &settings, &mut model, &can_listen);
    (model, verdicts)
}

fn of_kind<K: KubeKind>(all: &[Value]) -> KubeObjects<K> {
    all.iter()
        .filter(|object| object["kind"] == K::KIND)
        .map(|object| KubeObject::read(serde_json::from_value(object.clone()).unwrap(), K::VERSIONS[0]))
        .map(|object| (object.key(), object))
        .collect()
}

fn reason(fault: &Option<StatusFault>) -> &'static str {
    fault.as_ref().map_or(OK, |(reason, _)| reason)
}

fn port(model: &Declared, ingress: usize) -> u16 {
    model.ingresses[ingress].listeners[0].addr.port()
}

/// The weight and the number of endpoints of each of the first route's destinations.
fn shares(model: &Declared) -> Vec<(u32, usize)> {
    let destinations = model.routes[0].rules[0].action.destinations().iter();
    destinations.map(|share| (share.weight, model.endpoints.of(&share.backend.id).len())).collect()
}

/// The owner of the first Domain.
fn owner(model: &Declared) -> String {
    match &model.domains[0].owner {
        Owner::Absent(_) => "absent".to_owned(),
        Owner::Unusable(_) => "unusable".to_owned(),
        Owner::Route { destination, .. } => format!("Route to {}", destination.backend.id.name()),
        Owner::TlsRoute(id) => format!("TLSRoute {}", id.name()),
    }
}

/// Maps are merged, and anything else is replaced.
fn with(mut base: Value, change: Value) -> Value {
    let Some(fields) = change.as_object().filter(|_| base.is_object()) else { return change };
    for (key, value) in fields {
        base[key] = with(base[key].take(), value.clone());
    }
    base
}

/// `name` is `namespace/name`.
fn object(kind: &str, name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let metadata = json!({"namespace": namespace, "name": name, "creationTimestamp": "2025-01-01T00:00:00Z"});
    json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
}

fn younger(object: Value) -> Value {
    with(object, json!({"metadata": {"creationTimestamp": "2025-06-01T00:00:00Z"}}))
}

/// Each of `listeners` says how that listener differs from the usual one.
fn gateway(name: &str, listeners: &[Value]) -> Value {
    let mut usual = json!({"name": "tls", "port": 443, "protocol": "TLS", "tls": {"mode": "Passthrough"}});
    usual["allowedRoutes"] = json!({"namespaces": {"from": "All"}});
    let listeners: Value = listeners.iter().map(|fields| with(usual.clone(), fields.clone())).collect();
    object("Gateway", name, json!({"gatewayClassName": "snigate", "listeners": listeners}))
}

fn edge(listeners: &[Value]) -> Value {
    gateway("infra/edge", listeners)
}

fn open_edge() -> Value {
    edge(&[json!({})])
}

/// On `infra/edge`, to the Service `web`.
fn tls_route(name: &str, hostname: &str) -> Value {
    let parent = json!({"group": GATEWAY_GROUP, "kind": "Gateway", "namespace": "infra", "name": "edge"});
    let rule = json!({"backendRefs": [{"name": "web", "port": 443}]});
    object("TLSRoute", name, json!({"parentRefs": [parent], "hostnames": [hostname], "rules": [rule]}))
}

fn shop() -> Value {
    tls_route("apps/shop", "shop.test")
}

fn route_to(backends: Value) -> Value {
    with(shop(), json!({"spec": {"rules": [{"backendRefs": backends}]}}))
}

/// `apps/shop`, to the Service `web`.
fn ingress(annotations: Value) -> Value {
    let annotations = with(json!({"nginx.ingress.kubernetes.io/ssl-passthrough": "true"}), annotations);
    let backend = json!({"service": {"name": "web", "port": {"number": 443}}});
    let spec =
        json!({"ingressClassName": "nginx", "defaultBackend": backend, "rules": [{"host": "shop.test"}]});
    with(object("Ingress", "apps/shop", spec), json!({"metadata": {"annotations": annotations}}))
}

/// It has the name of its target.
fn policy(kind: &str, target: &str, fields: Value) -> Value {
    object(kind, target, with(json!({"targetRefs": [{"name": target.split_once('/').unwrap().1}]}), fields))
}

fn service(name: &str) -> Value {
    let ports = json!([{"name": "metrics", "port": 9}, {"name": "https", "port": 443}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    object("Service", name, json!({"ports": ports}))
}

/// The slice of the Service with the same name.
fn slice(name: &str) -> Value {
    let fields = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": name.split_once('/').unwrap().1}},
        "ports": [{"name": "metrics", "port": 9}, {"name": "https", "port": 8443}],
        "endpoints": [{"addresses": ["10.0.0.1"]}],
    });
    with(object("EndpointSlice", name, Value::Null), fields)
}

fn route(fields: Value) -> Value {
    let contract = with(json!({"host": "shop.test", "serviceUnitRef": {"name": "web"}}), fields);
    object("Route", "apps/shop", json!({"contract": contract}))
}

fn domain(fields: Value) -> Value {
    let contract =
        with(json!({"host": "shop.test", "routeRef": {"name": "shop"}, "tlsStrategy": "custom"}), fields);
    object("Domain", "apps/shop", json!({"contract": contract}))
}

fn granted(domain: Value) -> Value {
    with(domain, json!({"status": {"contract": {"claimedHost": "shop.test"}}}))
}
