//! Gateways and TLSRoutes.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::cluster::*;
use crate::harness::*;

struct World {
    cluster: Cluster,
    gateway: Gateway,
    _backends: Vec<Backend>,
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn gateway_api() {
    if !is_isolated() {
        return;
    }
    let cluster = Cluster::start();
    the_shipped_manifests_pass_a_dry_run(&cluster);
    let mut team = object("Namespace", "team", Value::Null);
    team["metadata"]["labels"] = json!({"tier": "gold"});
    cluster.apply(&[team, edge(&[listener("all", 443, None)])]);
    let ipv6 = SocketAddr::new("fd07::1".parse().unwrap(), 9443);
    let backends = [("default/a", pod_address()), ("default/b", ipv6), ("team/c", pod_address())].map(
        |(name, address)| {
            cluster.apply(&service(name, address));
            Backend::named_at(address, &name[name.len() - 1..])
        },
    );
    let gateway = cluster.replica(1, &["--publish-service=snigate-system/snigate"]);
    let mut world = World { cluster, gateway, _backends: backends.into() };
    world.real_tls_passes_and_follows_ready_endpoints();
    world.listeners_are_judged_one_by_one();
    world.routes_attach_by_the_rules();
    world.backends_keep_their_shares();
    world.others_status_is_left_alone_and_ours_is_written_once();
    world.files_are_served_beside_the_cluster();
    world.the_last_table_serves_while_the_api_server_is_away();
}

fn the_shipped_manifests_pass_a_dry_run(cluster: &Cluster) {
    assert_eq!(cluster.kubectl(&format!("apply --dry-run=server -k {DEPLOY}")).exits(0).stderr, "");
    cluster.kubectl(&format!("apply --dry-run=server -f {DEPLOY}/examples")).exits(0);
    let files = cluster
        .kubectl(&format!("apply --dry-run=server --output json -f {DEPLOY}/examples/files.yaml"))
        .json();
    Folder::with(files["items"][0]["data"]["routes.yaml"].as_str().unwrap()).check().exits(0);
    cluster
        .kubectl("auth can-i delete secrets --as system:serviceaccount:snigate-system:snigate")
        .prints("no");
}

impl World {
    #[track_caller]
    fn wait_for_route(&self, name: &str, kind: &str, expected: &str) {
        let (namespace, name) = name.split_once('/').unwrap();
        wait_for(&format!("{kind} of {name}"), expected.to_owned(), || {
            let route = self.cluster.get(namespace, &format!("tlsroute/{name}"));
            let parent = &route["status"]["parents"][0];
            if parent["conditions"][0]["observedGeneration"] == route["metadata"]["generation"] {
                condition(parent, kind)
            } else {
                String::new()
            }
        });
    }

    /// Its status, once that is of its present generation.
    fn gateway_status(&self, name: &str) -> Value {
        let mut gateway = Value::Null;
        wait_until("the Gateway's status", || {
            gateway = self.cluster.get("default", &format!("gateway/{name}"));
            gateway["status"]["conditions"][0]["observedGeneration"] == gateway["metadata"]["generation"]
        });
        gateway["status"].take()
    }

    fn real_tls_passes_and_follows_ready_endpoints(&self) {
        let (authority, address) = (tls::Authority::generate(), pod_address());
        let _backend = tls::backend_at(address, authority.server("secure.test"), "200 OK", "hello");
        let [service, mut slice] = service("default/secure", address);
        self.cluster.apply(&[service, slice.clone(), tls_route("default/secure", "secure.test", "secure")]);
        let get = || {
            tls::connect(self.gateway.address, "secure.test", &[], authority.client())
                .and_then(|mut client| tls::get(&mut client))
                .ok()
        };
        wait_for("an answer", Some(b"hello".to_vec()), get);
        self.wait_for_route("default/secure", "Accepted", "True/Accepted");
        self.wait_for_route("default/secure", "ResolvedRefs", "True/ResolvedRefs");
        assert_eq!(
            condition(&self.cluster.get("default", "gatewayclass/snigate")["status"], "Accepted"),
            "True/Accepted"
        );
        // No match is a plain close, without an alert.
        self.gateway.open(Hello::to("other.test").bytes()).expect_hang_up();

        slice["endpoints"][0]["conditions"]["ready"] = false.into();
        self.cluster.apply(&[slice]);
        wait_for("no answer", None, get);
        self.cluster.kubectl("delete --namespace default tlsroute/secure").exits(0);
    }

    fn listeners_are_judged_one_by_one(&self) {
        let _taken = std::net::TcpListener::bind((self.gateway.address.ip(), 445)).unwrap();
        let (mut gold, mut odd) = (listener("gold", 444, Some("*.gold.test")), listener("odd", 446, None));
        gold["allowedRoutes"]["namespaces"] =
            json!({"from": "Selector", "selector": {"matchLabels": {"tier": "gold"}}});
        odd["allowedRoutes"]["kinds"] = json!([{"kind": "HTTPRoute"}]);
        let terminating = json!({"name": "end", "port": 447, "protocol": "TLS", "tls": {"mode": "Terminate", "certificateRefs": [{"name": "x"}]}});
        let http = json!({"name": "http", "port": 80, "protocol": "HTTP"});
        self.cluster.apply(&[
            edge(&[listener("all", 443, None), listener("shop", 443, Some("*.shop.test")), gold, listener("taken", 445, None), odd, terminating, http]),
            object("Gateway", "default/late", json!({"gatewayClassName": "snigate", "listeners": [listener("shop", 443, Some("*.shop.test"))]})),
            object("Gateway", "default/foreign", json!({"gatewayClassName": "other", "listeners": [listener("all", 448, None)]})),
        ]);
        let status = self.gateway_status("edge");
        assert_eq!(
            ["Accepted", "Programmed"].map(|kind| condition(&status, kind)),
            ["True/ListenersNotValid", "True/Programmed"]
        );
        assert_eq!(
            status["addresses"],
            json!([{"type": "IPAddress", "value": self.cluster.get("snigate-system", "service/snigate")["spec"]["clusterIP"]}])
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
            condition(&self.gateway_status("late")["listeners"][0], "Conflicted"),
            "True/HostnameConflict"
        );
        assert_eq!(
            condition(&self.cluster.get("default", "gateway/foreign")["status"], "Accepted"),
            "Unknown/Pending"
        );
        assert!(!is_listening((self.gateway.address.ip(), 448).into()));
    }

    fn routes_attach_by_the_rules(&self) {
        let on = |key: &str, value: Value, mut route: Value| {
            route["spec"]["parentRefs"][0][key] = value;
            route
        };
        self.cluster.apply(&[
            on("sectionName", "all".into(), tls_route("default/a-wide", "*.test", "a")),
            on("sectionName", "all".into(), tls_route("default/b-isolated", "x.shop.test", "a")),
            tls_route("default/c-first", "cart.shop.test", "b"),
            tls_route("default/d-second", "cart.shop.test", "a"),
            on("port", 444.into(), tls_route("team/narrowed", "*.test", "c")),
            on("port", 444.into(), tls_route("default/unwelcome", "x.gold.test", "a")),
            on("sectionName", "shop".into(), tls_route("default/misnamed", "x.other.test", "a")),
            on("sectionName", "none".into(), tls_route("default/lost", "lost.example", "a")),
        ]);
        self.wait_for_route("default/unwelcome", "Accepted", "False/NotAllowedByListeners");
        self.wait_for_route("default/misnamed", "Accepted", "False/NoMatchingListenerHostname");
        self.wait_for_route("default/lost", "Accepted", "False/NoMatchingParent");
        let at = |port: u16, host| {
            Gateway::who_answers((self.gateway.address.ip(), port).into(), &Hello::to(host))
        };
        assert_eq!(
            ["any.test", "x.shop.test", "y.shop.test", "cart.shop.test"].map(|host| at(443, host)),
            ["a", "nobody", "nobody", "b"]
        );
        assert_eq!(["x.gold.test", "any.test"].map(|host| at(444, host)), ["c", "nobody"]);
        wait_for("attachedRoutes", [4, 2, 1].map(Value::from), || {
            [0, 1, 2].map(|at| self.gateway_status("edge")["listeners"][at]["attachedRoutes"].clone())
        });
    }

    fn backends_keep_their_shares(&self) {
        let with = |backends: Value| {
            let mut route = tls_route("default/split", "split.example", "");
            route["spec"]["rules"][0]["backendRefs"] = backends;
            self.cluster.apply(&[route]);
        };
        with(
            json!([{"name": "a", "port": 443, "weight": 1}, {"name": "b", "port": 443, "weight": 0}, {"name": "gone", "port": 443, "weight": 3}]),
        );
        self.wait_for_route("default/split", "ResolvedRefs", "False/BackendNotFound");
        let answers: Vec<_> = (0..400).map(|_| self.gateway.who_serves("split.example")).collect();
        let [served, refused] =
            ["a", "nobody"].map(|name| answers.iter().filter(|answer| *answer == name).count());
        assert!(served + refused == 400 && (55..145).contains(&served), "{served} and {refused}");

        with(json!([{"group": "example.com", "kind": "Bucket", "name": "a"}]));
        self.wait_for_route("default/split", "ResolvedRefs", "False/InvalidKind");
        with(json!([{"name": "c", "namespace": "team", "port": 443}]));
        self.wait_for_route("default/split", "ResolvedRefs", "False/RefNotPermitted");
        assert_eq!(self.gateway.who_serves("split.example"), "nobody");
        let from =
            json!([{"group": "gateway.networking.k8s.io", "kind": "TLSRoute", "namespace": "default"}]);
        self.cluster.apply(&[object(
            "ReferenceGrant",
            "team/grant",
            json!({"from": from, "to": [{"group": "", "kind": "Service", "name": "c"}]}),
        )]);
        self.gateway.wait_until_served_by("split.example", "c");
        self.cluster.kubectl("delete --namespace team referencegrant/grant").exits(0);
        self.gateway.wait_until_served_by("split.example", "nobody");
        self.wait_for_route("default/split", "ResolvedRefs", "False/RefNotPermitted");
    }

    fn others_status_is_left_alone_and_ours_is_written_once(&self) {
        let status_writes = || {
            let metrics = self.cluster.kubectl("get --raw /metrics").stdout;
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
        let mut theirs = self.cluster.get("default", "tlsroute/lost")["status"]["parents"][0].clone();
        theirs["controllerName"] = "example.com/other".into();
        let before = status_writes();
        let patch = json!([{"op": "add", "path": "/status/parents/-", "value": theirs}]);
        self.cluster.folder.write("patch.json", patch.to_string());
        self.cluster.kubectl("patch --namespace default tlsroute/lost --subresource=status --type=json --patch-file=patch.json").exits(0);

        let mut moved = tls_route("default/lost", "lost.example", "a");
        moved["spec"]["parentRefs"][0]["name"] = "foreign".into();
        self.cluster.apply(&[moved]);
        wait_for("our entry to go", json!([theirs]), || {
            self.cluster.get("default", "tlsroute/lost")["status"]["parents"].take()
        });
        assert_eq!(status_writes(), before + 1);
    }

    fn files_are_served_beside_the_cluster(&self) {
        let (backend, address) = (Backend::named("file"), free_address());
        self.cluster.folder.write("files/main.yaml", site("file", "file.example", backend.address));
        let both = self.cluster.replica(2, &["--config=files", &format!("--listen={address}")]);
        assert_eq!(
            [Gateway::who_answers(address, &Hello::to("file.example")), both.who_serves("any.test")],
            ["file", "a"]
        );
        self.cluster.folder.replace("files/main.yaml", "kind: [");
        both.wait_for_metric("snigate_config_stale", &[], 1);
        self.cluster.apply(&[tls_route("default/meanwhile", "meanwhile.example", "b")]);
        both.wait_until_served_by("meanwhile.example", "b");
        assert_eq!(
            (
                Gateway::who_answers(address, &Hello::to("file.example")),
                both.metric("snigate_config_stale", &[])
            ),
            ("file".into(), 1)
        );
    }

    fn the_last_table_serves_while_the_api_server_is_away(&mut self) {
        let traffic = [
            Traffic::connections(self.gateway.address, "any.test"),
            Traffic::stream(self.gateway.address, "cart.shop.test"),
        ];
        self.cluster.kill_api_server();
        self.gateway.wait_for_log("can't watch the API server");
        let newcomer = self.cluster.spawn_replica(3, &[]);
        newcomer.wait_for_log("can't watch the API server");
        assert_eq!([&self.gateway, &newcomer].map(|replica| replica.status_of("/readyz")), [200, 503]);

        self.cluster.start_api_server();
        wait_long("readiness", || newcomer.status_of("/readyz") == 200);
        assert_eq!(newcomer.who_serves("any.test"), "a");
        self.cluster.apply(&[tls_route("default/after", "after.example", "b")]);
        self.gateway.wait_until_served_by("after.example", "b");
        self.wait_for_route("default/after", "Accepted", "True/Accepted");
        traffic.into_iter().for_each(Traffic::finish);
    }
}
