//! Gateways and TLSRoutes.

use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_shipped_manifests_pass_a_dry_run() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.kubectl("delete deployment snigate --namespace snigate-system").exits(0);
    cluster.kubectl("delete service snigate --namespace snigate-system").exits(0);
    cluster.kubectl(&format!("apply --dry-run=server -k {DEPLOY}")).exits(0).prints("snigate-domains");
    let without = cluster.kubectl(&format!("kustomize {DEPLOY}-without-domains"));
    assert!(without.exits(0).stdout.contains("--domains=off") && !without.stdout.contains("secrets"));
    for example in ["files", "tlsroute", "workload"] {
        cluster.kubectl(&format!("apply --dry-run=server -f {DEPLOY}/examples/{example}.yaml")).exits(0);
    }
    let files = cluster
        .kubectl(&format!("apply --dry-run=server --output json -f {DEPLOY}/examples/files.yaml"))
        .json();
    Folder::with(files["items"][0]["data"]["routes.yaml"].as_str().unwrap()).check().exits(0);
    cluster
        .kubectl("auth can-i delete secrets --as system:serviceaccount:snigate-system:snigate")
        .prints("no");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn real_tls_passes_and_follows_ready_endpoints() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.apply(&[edge(&[listener("all", 443, None)])]);
    let gateway = cluster.replica(1, &[]);
    let authority = tls::Authority::generate();
    let address = pod_address();
    let _backend = tls::backend_at(address, authority.server("secure.test"), "200 OK", "hello");
    let [service, mut slice] = service("default/secure", address);
    cluster.apply(&[service, slice.clone(), tls_route("default/secure", "secure.test", "secure")]);
    let get = || {
        tls::connect(gateway.address, "secure.test", &[], authority.client())
            .and_then(|mut client| tls::get(&mut client))
            .ok()
    };
    wait_for("an answer", Some(b"hello".to_vec()), get);
    wait_for_route(&cluster, "default/secure", "Accepted", "True/Accepted");
    wait_for_route(&cluster, "default/secure", "ResolvedRefs", "True/ResolvedRefs");
    assert_eq!(
        condition(&cluster.get("default", "gatewayclass/snigate")["status"], "Accepted"),
        "True/Accepted"
    );
    // No match is a plain close, without an alert.
    gateway.open(Hello::to("other.test").bytes()).expect_hang_up();

    slice["endpoints"][0]["conditions"]["ready"] = false.into();
    cluster.apply(&[slice]);
    wait_for("no answer", None, get);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn listeners_are_judged_one_by_one() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.apply(&[edge(&[listener("all", 443, None)])]);
    let gateway = cluster.installed(1, "service.type=ClusterIP");
    let _taken = TcpListener::bind((gateway.address.ip(), 445)).unwrap();
    apply_mixed_listeners(&cluster);
    let status = gateway_status(&cluster, "edge");
    assert_eq!(
        ["Accepted", "Programmed"].map(|kind| condition(&status, kind)),
        ["True/ListenersNotValid", "True/Programmed"]
    );
    assert_eq!(
        status["addresses"],
        json!([{"type": "IPAddress", "value": cluster.get("snigate-system", "service/snigate")["spec"]["clusterIP"]}])
    );
    let accepted: Vec<_> = status["listeners"]
        .as_array()
        .unwrap()
        .iter()
        .map(|listener| condition(listener, "Accepted"))
        .collect();
    assert_eq!(
        accepted[2..],
        [
            "True/Accepted",
            "False/PortUnavailable",
            "True/Accepted",
            "False/UnsupportedValue",
            "False/UnsupportedProtocol"
        ]
    );
    assert_eq!(
        status["listeners"][0]["supportedKinds"],
        json!([{"group": "gateway.networking.k8s.io", "kind": "TLSRoute"}])
    );
    assert_eq!(
        (condition(&status["listeners"][4], "ResolvedRefs"), &status["listeners"][4]["supportedKinds"]),
        ("False/InvalidRouteKinds".into(), &json!([]))
    );
    assert_eq!(
        condition(&gateway_status(&cluster, "late")["listeners"][0], "Conflicted"),
        "True/HostnameConflict"
    );
    assert_eq!(
        condition(&cluster.get("default", "gateway/foreign")["status"], "Accepted"),
        "Unknown/Pending"
    );
    assert!(!is_listening((gateway.address.ip(), 448).into()));
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn routes_attach_by_the_rules() {
    let Some(cluster) = shared::cluster() else { return };
    let _backends = backends(&cluster);
    let gateway = cluster.replica(1, &[]);
    let _taken = TcpListener::bind((gateway.address.ip(), 445)).unwrap();
    apply_mixed_listeners(&cluster);
    let on = |key: &str, value: Value, mut route: Value| {
        route["spec"]["parentRefs"][0][key] = value;
        route
    };
    cluster.apply(&[
        on("sectionName", "all".into(), tls_route("default/a-wide", "*.test", "a")),
        on("sectionName", "all".into(), tls_route("default/b-isolated", "x.shop.test", "a")),
        tls_route("default/c-first", "cart.shop.test", "b"),
        tls_route("default/d-second", "cart.shop.test", "a"),
        on("port", 444.into(), tls_route("team/narrowed", "*.test", "c")),
        on("port", 444.into(), tls_route("default/unwelcome", "x.gold.test", "a")),
        on("sectionName", "shop".into(), tls_route("default/misnamed", "x.other.test", "a")),
        on("sectionName", "none".into(), tls_route("default/lost", "lost.example", "a")),
    ]);
    wait_for_route(&cluster, "default/unwelcome", "Accepted", "False/NotAllowedByListeners");
    wait_for_route(&cluster, "default/misnamed", "Accepted", "False/NoMatchingListenerHostname");
    wait_for_route(&cluster, "default/lost", "Accepted", "False/NoMatchingParent");
    let at = |port: u16, host| Gateway::who_answers((gateway.address.ip(), port).into(), &Hello::to(host));
    assert_eq!(
        ["any.test", "x.shop.test", "y.shop.test", "cart.shop.test"].map(|host| at(443, host)),
        ["a", "nobody", "nobody", "b"]
    );
    assert_eq!(["x.gold.test", "any.test"].map(|host| at(444, host)), ["c", "nobody"]);
    wait_for("attachedRoutes", [4, 2, 1].map(Value::from), || {
        [0, 1, 2].map(|at| gateway_status(&cluster, "edge")["listeners"][at]["attachedRoutes"].clone())
    });
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn backends_keep_their_shares() {
    let Some(cluster) = shared::cluster() else { return };
    let _backends = backends(&cluster);
    cluster.apply(&[edge(&[listener("all", 443, None)])]);
    let gateway = cluster.replica(1, &[]);
    apply_split(
        &cluster,
        json!([{"name": "a", "port": 443, "weight": 1}, {"name": "b", "port": 443, "weight": 0}, {"name": "gone", "port": 443, "weight": 3}]),
    );
    wait_for_route(&cluster, "default/split", "ResolvedRefs", "False/BackendNotFound");
    let answers: Vec<_> = (0..400).map(|_| gateway.who_serves("split.example")).collect();
    let [served, refused] =
        ["a", "nobody"].map(|name| answers.iter().filter(|answer| *answer == name).count());
    assert!(served + refused == 400 && (55..145).contains(&served), "{served} and {refused}");

    apply_split(&cluster, json!([{"group": "example.com", "kind": "Bucket", "name": "a"}]));
    wait_for_route(&cluster, "default/split", "ResolvedRefs", "False/InvalidKind");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_backend_in_another_namespace_needs_a_grant() {
    let Some(cluster) = shared::cluster() else { return };
    let _backends = backends(&cluster);
    cluster.apply(&[edge(&[listener("all", 443, None)])]);
    let gateway = cluster.replica(1, &[]);
    apply_split(&cluster, json!([{"name": "c", "namespace": "team", "port": 443}]));
    wait_for_route(&cluster, "default/split", "ResolvedRefs", "False/RefNotPermitted");
    assert_eq!(gateway.who_serves("split.example"), "nobody");
    let from = json!([{"group": "gateway.networking.k8s.io", "kind": "TLSRoute", "namespace": "default"}]);
    cluster.apply(&[object(
        "ReferenceGrant",
        "team/grant",
        json!({"from": from, "to": [{"group": "", "kind": "Service", "name": "c"}]}),
    )]);
    gateway.wait_until_served_by("split.example", "c");
    cluster.kubectl("delete --namespace team referencegrant/grant").exits(0);
    gateway.wait_until_served_by("split.example", "nobody");
    wait_for_route(&cluster, "default/split", "ResolvedRefs", "False/RefNotPermitted");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn others_status_is_left_alone_and_ours_is_written_once() {
    let Some(cluster) = shared::cluster() else { return };
    let mut lost = tls_route("default/lost", "lost.example", "a");
    lost["spec"]["parentRefs"][0]["sectionName"] = "none".into();
    cluster.apply(&[edge(&[listener("all", 443, None)]), foreign_gateway(), lost]);
    let _gateway = cluster.replica(1, &[]);
    wait_for_route(&cluster, "default/lost", "Accepted", "False/NoMatchingParent");
    gateway_status(&cluster, "edge");
    wait_for("the class", "True/Accepted".to_owned(), || {
        condition(&cluster.get("default", "gatewayclass/snigate")["status"], "Accepted")
    });

    let status_writes = || {
        let metrics = cluster.kubectl("get --raw /metrics").stdout;
        let ours = |line: &&str| {
            line.starts_with("apiserver_request_total")
                && line.contains("gateway.networking")
                && line.contains("verb=\"PUT\"")
        };
        metrics
            .lines()
            .filter(ours)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let mut theirs = cluster.get("default", "tlsroute/lost")["status"]["parents"][0].clone();
    theirs["controllerName"] = "example.com/other".into();
    let before = status_writes();
    let patch = json!([{"op": "add", "path": "/status/parents/-", "value": theirs}]);
    cluster.folder.write("patch.json", patch.to_string());
    cluster.kubectl("patch --namespace default tlsroute/lost --subresource=status --type=json --patch-file=patch.json").exits(0);

    let mut moved = tls_route("default/lost", "lost.example", "a");
    moved["spec"]["parentRefs"][0]["name"] = "foreign".into();
    cluster.apply(&[moved]);
    wait_for("our entry to go", json!([theirs]), || {
        cluster.get("default", "tlsroute/lost")["status"]["parents"].take()
    });
    assert_eq!(status_writes(), before + 1);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn files_are_served_beside_the_cluster() {
    let Some(cluster) = shared::cluster() else { return };
    let _backends = backends(&cluster);
    cluster.apply(&[edge(&[listener("all", 443, None)]), tls_route("default/wide", "*.test", "a")]);
    let backend = Backend::named("file");
    let address = free_address();
    cluster.folder.write("files/main.yaml", site("file", "file.example", backend.address));
    let both = cluster.replica(2, &["--config=files", &format!("--listen={address}")]);
    assert_eq!(
        [Gateway::who_answers(address, &Hello::to("file.example")), both.who_serves("any.test")],
        ["file", "a"]
    );
    cluster.folder.replace("files/main.yaml", "kind: [");
    both.wait_for_metric("snigate_config_stale", &[], 1);
    cluster.apply(&[tls_route("default/meanwhile", "meanwhile.example", "b")]);
    both.wait_until_served_by("meanwhile.example", "b");
    assert_eq!(
        (Gateway::who_answers(address, &Hello::to("file.example")), both.metric("snigate_config_stale", &[])),
        ("file".into(), 1)
    );
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_last_table_serves_while_the_api_server_is_away() {
    if !is_isolated() {
        return;
    }
    let mut cluster = Cluster::start();
    let _backends = backends(&cluster);
    cluster.apply(&[
        edge(&[listener("all", 443, None)]),
        tls_route("default/wide", "*.test", "a"),
        tls_route("default/cart", "cart.shop.test", "b"),
    ]);
    let gateway = cluster.replica(1, &[]);
    let traffic = [
        Traffic::connections(gateway.address, "any.test"),
        Traffic::stream(gateway.address, "cart.shop.test"),
    ];
    cluster.kill_api_server();
    gateway.wait_for_log("can't watch the API server");
    let newcomer = cluster.spawn_replica(3, &[]);
    newcomer.wait_for_log("can't watch the API server");
    assert_eq!([&gateway, &newcomer].map(|replica| replica.status_of("/readyz")), [200, 503]);

    cluster.start_api_server();
    wait_long("readiness", || newcomer.status_of("/readyz") == 200);
    assert_eq!(newcomer.who_serves("any.test"), "a");
    cluster.apply(&[tls_route("default/after", "after.example", "b")]);
    gateway.wait_until_served_by("after.example", "b");
    wait_for_route(&cluster, "default/after", "Accepted", "True/Accepted");
    for traffic in traffic {
        traffic.finish();
    }
}

/// The Services `default/a`, `default/b` on IPv6, and `team/c`, each with a backend of that name.
fn backends(cluster: &Cluster) -> [Backend; 3] {
    let mut team = object("Namespace", "team", Value::Null);
    team["metadata"]["labels"] = json!({"tier": "gold"});
    let ipv6 = SocketAddr::new("fd07::1".parse().unwrap(), 9443);
    let mut objects = vec![team];
    let backends = [("default/a", pod_address()), ("default/b", ipv6), ("team/c", pod_address())].map(
        |(name, address)| {
            objects.extend(service(name, address));
            Backend::named_at(address, &name[name.len() - 1..])
        },
    );
    cluster.apply(&objects);
    backends
}

/// `default/edge` with good and bad listeners, a newer Gateway in conflict with it, and one of another class.
fn apply_mixed_listeners(cluster: &Cluster) {
    let mut gold = listener("gold", 444, Some("*.gold.test"));
    let mut odd = listener("odd", 446, None);
    gold["allowedRoutes"]["namespaces"] =
        json!({"from": "Selector", "selector": {"matchLabels": {"tier": "gold"}}});
    odd["allowedRoutes"]["kinds"] = json!([{"kind": "HTTPRoute"}]);
    let terminating = json!({"name": "end", "port": 447, "protocol": "TLS", "tls": {"mode": "Terminate", "certificateRefs": [{"name": "x"}]}});
    let http = json!({"name": "http", "port": 80, "protocol": "HTTP"});
    cluster.apply(&[
        edge(&[
            listener("all", 443, None),
            listener("shop", 443, Some("*.shop.test")),
            gold,
            listener("taken", 445, None),
            odd,
            terminating,
            http,
        ]),
        object(
            "Gateway",
            "default/late",
            json!({"gatewayClassName": "snigate", "listeners": [listener("shop", 443, Some("*.shop.test"))]}),
        ),
        foreign_gateway(),
    ]);
}

fn foreign_gateway() -> Value {
    object(
        "Gateway",
        "default/foreign",
        json!({"gatewayClassName": "other", "listeners": [listener("all", 448, None)]}),
    )
}

/// The route for `split.example`.
fn apply_split(cluster: &Cluster, backends: Value) {
    let mut route = tls_route("default/split", "split.example", "");
    route["spec"]["rules"][0]["backendRefs"] = backends;
    cluster.apply(&[route]);
}

#[track_caller]
fn wait_for_route(cluster: &Cluster, name: &str, kind: &str, expected: &str) {
    let (namespace, name) = name.split_once('/').unwrap();
    wait_for(&format!("{kind} of {name}"), expected.to_owned(), || {
        let route = cluster.get(namespace, &format!("tlsroute/{name}"));
        let parent = &route["status"]["parents"][0];
        if parent["conditions"][0]["observedGeneration"] == route["metadata"]["generation"] {
            condition(parent, kind)
        } else {
            String::new()
        }
    });
}

/// Its status, once that is of its present generation.
fn gateway_status(cluster: &Cluster, name: &str) -> Value {
    let mut gateway = Value::Null;
    wait_until("the Gateway's status", || {
        gateway = cluster.get("default", &format!("gateway/{name}"));
        gateway["status"]["conditions"][0]["observedGeneration"] == gateway["metadata"]["generation"]
    });
    gateway["status"].take()
}
