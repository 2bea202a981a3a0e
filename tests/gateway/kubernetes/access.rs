//! Side doors, objects that demand a policy, `--strict`, and routes that are served twice.

use serde_json::{Value, json};

use super::cluster::*;
use super::mock::MockServer;
use super::shared;
use crate::harness::*;

const REQUIRES_POLICY: &str = "snigate.io/requires-policy";

fn office_only(kind: &str, target: &str) -> Value {
    policy(kind, "default/office", target, json!({"allow": ["127.0.0.2"]}))
}

fn annotated(mut object: Value, key: &str, value: &str) -> Value {
    object["metadata"]["annotations"][key] = value.into();
    object
}

/// A gateway on a mock server that has `objects`, the Gateway `edge`, and the Service `shop`.
struct Site {
    gateway: Gateway,
    server: MockServer,
    _backend: Backend,
}

impl Site {
    fn start(objects: &[Value], flags: &[&str]) -> Self {
        let address = free_address();
        let backend = Backend::named("shop");
        let edge = edge(&[listener("all", address.port(), None)]);
        let server =
            MockServer::holding(&[&service("default/shop", backend.address), &[edge][..], objects].concat());
        let ingress_port = format!("--ingress-port={}", address.port());
        let gateway =
            server.spawn_gateway(address, &[flags, &["--ingress-class=nginx", &ingress_port]].concat());
        wait_for("readiness", 200, || gateway.status_of("/readyz"));
        Self { gateway, server, _backend: backend }
    }

    fn check(&self) -> Output {
        let ingress_port = format!("--ingress-port={}", self.gateway.address.port());
        run(self.server.snigate().args(["check", "--kubernetes", "--ingress-class=nginx", &ingress_port]))
    }

    /// Whether an outsider and the office are served.
    fn serves(&self, host: &str) -> [bool; 2] {
        [1, 2].map(|last| self.gateway.who_serves_from([127, 0, 0, last], host) == "shop")
    }
}

#[test]
fn each_open_way_to_a_guarded_service_is_closed_and_told_until_the_backend_checks_hosts() {
    let [route, domain] = domain("default/shop", "domain.test", "custom");
    let objects = [
        tls_route("default/admin", "admin.test", "shop"),
        office_only("RoutePolicy", "admin"),
        tls_route("default/open", "open.test", "shop"),
        ingress("default/old", "old.test", &[]),
        route,
        domain,
    ];
    let site = Site::start(&objects, &[]);
    let open = ["open.test", "old.test", "domain.test"];
    assert_eq!(site.serves("admin.test"), [false, true]);
    assert_eq!(open.map(|host| site.serves(host)), [[false; 2]; 3]);
    let check = site.check();
    for object in ["TLSRoute default/open", "Ingress default/old", "Route default/shop"] {
        check.says(&format!("the {object}: it is closed: a client who is kept from `admin.test`"));
    }
    check.says("`checksClient: true`");
    assert!(!check.stderr.contains("the TLSRoute default/admin"), "{}", check.stderr);

    site.server.apply(policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})));
    site.gateway.wait_until_served_by("open.test", "shop");
    assert_eq!(open.map(|host| site.serves(host)), [[true; 2]; 3]);
    assert_eq!(site.serves("admin.test"), [false, true]);
}

#[test]
fn two_ports_of_a_service_with_one_target_port_are_one_server() {
    for (target_port, is_side_door) in [(443, true), (8443, false)] {
        let ports = json!([{"name": "https", "port": 443}, {"name": "other", "port": 444, "targetPort": target_port}]);
        let mut open = tls_route("default/open", "open.test", "web");
        open["spec"]["rules"][0]["backendRefs"][0]["port"] = 444.into();
        let web = object("Service", "default/web", json!({"ports": ports}));
        let admin = tls_route("default/admin", "admin.test", "web");
        let check = Site::start(&[web, admin, office_only("RoutePolicy", "admin"), open], &[]).check();
        assert_eq!(
            check.stderr.contains("in a BackendPolicy for `default/web:443`"),
            is_side_door,
            "{check}"
        );
    }
}

#[test]
fn a_backend_of_weight_zero_stays_under_its_routes_guards() {
    let mut admin = tls_route("default/admin", "admin.test", "shop");
    admin["spec"]["rules"][0]["backendRefs"][0]["weight"] = 0.into();
    let open = tls_route("default/open", "open.test", "shop");
    let site = Site::start(&[admin, office_only("RoutePolicy", "admin"), open], &[]);
    assert_eq!(["admin.test", "open.test"].map(|host| site.serves(host)), [[false; 2]; 2]);
}

#[test]
fn policies_say_that_their_plain_ways_are_closed_until_the_backend_checks_clients() {
    let http = free_address();
    let plain = json!({"httpListen": [http], "nonTls": {"deploymentConfig": "shop", "port": 443}});
    let objects = [
        tls_route("default/admin", "admin.test", "shop"),
        office_only("RoutePolicy", "admin"),
        tls_route("default/open", "open.test", "shop"),
        policy("RoutePolicy", "default/web", "open", json!({"httpPort": 8080})),
        policy("ListenerPolicy", "default/plain", "edge", plain),
        policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})),
    ];
    let site = Site::start(&objects, &[]);
    site.check()
        .says("the RoutePolicy default/web: a way in is closed")
        .says("the ListenerPolicy default/plain: a way in is closed");
    assert_eq!(site.serves("open.test"), [true; 2]);
    let ssh = || site.gateway.open("SSH-2.0-client\r\n").greeting();
    assert_eq!(ssh(), None);

    site.server.apply(policy("BackendPolicy", "default/shop", "shop", json!({"checksClient": true})));
    wait_for("nonTls", Some("shop".to_owned()), ssh);
}

#[test]
fn a_route_that_requires_a_policy_keeps_its_name_closed_whenever_it_has_none() {
    let admin = tls_route("default/admin", "admin.test", "shop");
    let other = Backend::named("other");
    let [service, slice] = service("default/other", other.address);
    let site =
        Site::start(&[admin.clone(), tls_route("default/rest", "*.test", "other"), service, slice], &[]);
    assert_eq!(site.serves("admin.test"), [true; 2]);

    site.server.apply(annotated(admin, REQUIRES_POLICY, "true"));
    site.gateway.wait_until_served_by("admin.test", "nobody");
    assert_eq!(site.gateway.who_serves("www.test"), "other");
    site.server.apply(office_only("RoutePolicy", "admin"));
    wait_for("the office", [false, true], || site.serves("admin.test"));
    site.server.apply(office_only("RoutePolicy", "renamed"));
    wait_for("nobody", [false; 2], || site.serves("admin.test"));
}

#[test]
fn a_gateway_that_requires_a_policy_closes_all_that_is_behind_it() {
    let [route, domain] = domain("default/shop", "domain.test", "custom");
    let objects = [
        tls_route("default/new", "new.test", "shop"),
        ingress("default/old", "old.test", &[]),
        route,
        domain,
    ];
    let site = Site::start(&objects, &[]);
    let all = || ["new.test", "old.test", "domain.test"].map(|host| site.serves(host));
    assert_eq!(all(), [[true; 2]; 3]);

    let edge = edge(&[listener("all", site.gateway.address.port(), None)]);
    site.server.apply(annotated(edge, REQUIRES_POLICY, "true"));
    wait_for("nobody", [[false; 2]; 3], all);
    let check = site.check();
    check.says("the listener all: it is closed until a ListenerPolicy for it is accepted");
    for object in ["TLSRoute default/new", "Ingress default/old", "Route default/shop"] {
        check.says(&format!("the {object}: the listener default/edge/all is closed"));
    }
    site.server.apply(office_only("ListenerPolicy", "edge"));
    wait_for("the office", [[false, true]; 3], all);
}

#[test]
fn strict_closes_an_object_with_a_warning_and_holds_up_no_other() {
    let [_, ownerless] = domain("tenant/gone", "gone.test", "custom");
    let objects = [
        ingress("default/warned", "warned.test", &[("proxy-body-size", "1m")]),
        tls_route("default/rest", "*.test", "shop"),
        tls_route("tenant/broken", "broken.example", "missing"),
        ownerless,
    ];
    let site = Site::start(&objects, &["--strict"]);
    site.server.apply(tls_route("default/later", "later.example", "shop"));
    site.gateway.wait_until_served_by("later.example", "shop");
    assert_eq!(["www.test", "warned.test"].map(|host| site.gateway.who_serves(host)), ["shop", "nobody"]);
    site.server.apply(ingress("default/warned", "warned.test", &[]));
    site.gateway.wait_until_served_by("warned.test", "shop");
}

#[test]
fn an_ingress_and_a_tls_route_of_one_name_are_both_served_without_a_warning() {
    let site = Site::start(
        &[tls_route("default/shop", "new.test", "shop"), ingress("default/shop", "old.test", &[])],
        &[],
    );
    assert_eq!(["new.test", "old.test"].map(|host| site.gateway.who_serves(host)), ["shop"; 2]);
    site.check().exits(0).prints("0 warnings");
}

#[test]
fn a_rule_has_one_limit_on_two_ports_whenever_the_second_comes() {
    for is_later in [false, true] {
        let first = free_address();
        let second = std::net::SocketAddr::new(first.ip(), free_address().port());
        let backend = Backend::named("shop");
        let listeners = [listener("first", first.port(), None), listener("second", second.port(), None)];
        let objects = [
            edge(&listeners[..if is_later { 1 } else { 2 }]),
            tls_route("default/shop", "shop.test", "shop"),
            policy("RoutePolicy", "default/limit", "shop", json!({"maxConnections": 1})),
        ];
        let server = MockServer::holding(&[&service("default/shop", backend.address), &objects[..]].concat());
        let gateway = server.spawn_gateway(first, &[]);
        wait_for("readiness", 200, || gateway.status_of("/readyz"));
        let held = gateway.open(Hello::to("shop.test").bytes());
        assert_eq!(held.greeting().as_deref(), Some("shop"));

        server.apply(edge(&listeners));
        wait_until("the second port", || is_listening(second));
        let at_second = || Gateway::who_answers(second, &Hello::to("shop.test"));
        assert_eq!(at_second(), "nobody");
        gateway.wait_for_outcome("over_limit", 1);
        drop(held);
        wait_for("the freed slot", "shop".to_owned(), at_second);
    }
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn status_and_events_tell_of_side_doors_and_of_a_missing_policy() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.apply(&service("default/shop", pod_address()));
    cluster.apply(&domain("default/shop", "domain.test", "custom"));
    cluster.apply(&[
        edge(&[listener("any", 443, None)]),
        annotated(tls_route("default/admin", "admin.test", "shop"), REQUIRES_POLICY, "true"),
        tls_route("default/open", "open.test", "shop"),
        ingress("default/old", "old.test", &[]),
    ]);
    let _gateway = cluster.installed(1, "domains.enabled=true,ingressClass=nginx");
    let expect = |object: &str, path: &str, expected: &str| {
        let accepted =
            || condition(cluster.get("default", object).pointer(path).unwrap_or_default(), "Accepted");
        wait_until(&format!("{object} to be {expected}"), || accepted().starts_with(expected));
    };
    expect("tlsroute/admin", "/status/parents/0", "False/PolicyRequired");
    expect("tlsroute/open", "/status/parents/0", "False/SideDoor");
    expect("route/shop", "/status", "False/SideDoor");
    cluster.wait_for_event("old", "a client who is kept from `admin.test`");

    cluster.apply(&[
        office_only("RoutePolicy", "admin"),
        policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})),
    ]);
    expect("tlsroute/admin", "/status/parents/0", "True/");
    expect("tlsroute/open", "/status/parents/0", "True/");
    expect("route/shop", "/status", "True/");
}
