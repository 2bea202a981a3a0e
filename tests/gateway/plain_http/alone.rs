//! An ingress with `listen: []`, which serves only plain HTTP.

use super::*;

const OFFICE: &str = "10.0.0.0/8";

fn alone(name: &str, plain: SocketAddr) -> Manifest {
    Manifest::ingress(name).spec("listen", json!([])).spec("httpListen", [plain.to_string()])
}

fn on_plain(rules: impl IntoIterator<Item = Rule>) -> Manifest {
    Manifest::route("plain", rules).meta("public-ingress", "plain")
}

#[test]
fn it_opens_no_tls_port_until_a_reload_gives_it_one() {
    let backend = Backend::named("web");
    let port = backend.address.port();
    let plain = free_address();
    let map = format!(
        "---\napiVersion: snigate.io/v1alpha1\nkind: HostMap\nmetadata: {{name: map}}\n\
         spec: {{hosts: {{map.test: {{endpoints: 127.0.0.1, httpPort: {port}}}}}}}\n"
    );
    let own = Rule::host("own.test")
        .to("shop")
        .action("http", json!({"destinations": [{"deploymentConfig": "shop", "port": port}]}));
    let routes = yaml![routed([passing_to(port), own, Rule::host("moved.test").to("shop")]), map];
    let gateway = Gateway::start(yaml![alone("edge", plain), routes]);
    assert!(!is_listening(gateway.address));
    for host in [HOST, "own.test", "map.test"] {
        let client = Peer::connect(plain);
        client.send(get(host, "/"));
        assert_eq!(client.greeting().as_deref(), Some("web"), "{host}");
    }
    ask(plain, get(&format!("moved.test:{}", plain.port()), "/")).redirects_to("https://moved.test/");
    assert_eq!(gateway.json("/status")["ingresses"][0]["listen"], json!([]));
    gateway.ask(&["explain", HOST, "--live"]).exits(1).prints("only plain HTTP");

    gateway.reload(yaml![edge(plain), routes]);
    assert!(is_listening(gateway.address));
    gateway.reload(yaml![alone("edge", plain), routes]);
    wait_until("the TLS port to close", || !is_listening(gateway.address));
}

#[test]
fn it_needs_http_listen_and_takes_nothing_that_needs_a_tls_port() {
    let ingress = || alone("edge", free_address());
    for (field, value, cause) in [
        ("httpListen", Value::Null, "`listen` is empty"),
        ("httpListen", json!([]), "`listen` is empty"),
        ("listen", Value::Null, "`listen` is empty"),
        ("nonTls", json!({"refuse": true}), "`nonTls` can't apply"),
        ("quic", json!(true), "`quic` can't apply"),
        ("postgres", json!(true), "`postgres` can't apply"),
        ("forward", json!({"refuse": true}), "`httpListen` can't apply"),
    ] {
        Folder::with(yaml![ingress().spec(field, value)]).check().exits(1).says(cause);
    }
    Folder::with(yaml![ingress().spec("quic", false)]).check().exits(0);
}

#[test]
fn a_route_and_explain_mean_the_tls_ingress_unless_they_name_this_one() {
    let tls = |name| Manifest::ingress(name).listen([free_address()]);
    let own = Manifest::route("own", [passing_to(8080)]).meta("public-ingress", "default");
    let manifests = yaml![
        alone("default", free_address()),
        tls("tcp").spec("forward", json!({"refuse": true})),
        tls("secure"),
        routed([shop()]),
        own
    ];
    let folder = Folder::with(&manifests);
    assert_eq!(folder.choice(&[HOST]), "shop#0");
    let explained = folder.snigate(&["explain", HOST, "--ingress", "default"]);
    explained.exits(1).prints("isn't taken").prints("is passed to port 8080, by rule 0 of own");

    Folder::with(yaml![manifests, tls("second")]).check().exits(1).says("`default` serves only plain HTTP");
}

#[test]
fn only_what_it_passes_on_is_a_way_and_it_lifts_no_guard() {
    let check = |over_tls: Vec<Rule>, rule: Rule| {
        let ingresses = yaml![Manifest::ingress("edge"), alone("plain", free_address())];
        Folder::with(yaml![ingresses, routed(over_tls), on_plain([rule])]).check()
    };
    let guarded = || shop().action("allow", OFFICE);
    let other = || Rule::host("other.test").to("shop");
    check(vec![guarded()], shop()).exits(0);
    check(vec![guarded()], other()).exits(0);
    check(vec![guarded()], passing_to(8080)).exits(1).says("can still reach it");
    check(vec![guarded()], other().action("httpPort", 8080)).exits(1).says("can still reach it");
    check(vec![guarded(), other()], shop()).exits(1).says("can still reach it");
}

#[test]
fn to_gain_a_tls_port_is_a_widening() {
    let plain = alone("edge", free_address());
    let folder = Folder::with(yaml![plain.clone().listen([":8443"]), routed([passing_to(8080)])]);
    folder.write("old/main.yaml", yaml![plain, routed([passing_to(8080)])]);
    folder.snigate(&["diff", "--against", "old", "--fail-on-widening"]).exits(1).prints("get in at :8443");
}
