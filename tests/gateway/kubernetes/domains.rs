//! Domains as custom resources, with two replicas and Pebble.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::cluster::*;
use crate::harness::*;

struct World {
    cluster: Cluster,
    pebble: Pebble,
    leader: Gateway,
    follower: Gateway,
    workload: Backend,
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn domains() {
    if !is_isolated() {
        return;
    }
    let cluster = Cluster::start();
    let mut own = listener("own", 443, Some("*.own.test"));
    own["allowedRoutes"]["namespaces"]["from"] = "Same".into();
    let namespaces = ["dev", "rival"].map(|name| object("Namespace", name, Value::Null));
    cluster.apply(&[&namespaces[..], &[edge(&[listener("all", 443, None), own])]].concat());
    // Pebble only ever asks the second replica.
    let pebble = Pebble::start(Duration::from_secs(3600), ([127, 0, 1, 2], 80).into());
    let replica = |number| {
        let listen = format!("--acme-listen=127.0.1.{number}:80");
        cluster.replica(
            number,
            &[&pebble.flags()[..], &[&listen, "--builtin-ca", "--platform-domain=*.dev.test"]].concat(),
        )
    };
    let leader = replica(1);
    leader.wait_for_log("now writes status");
    let follower = replica(2);
    let mut world = World { cluster, pebble, leader, follower, workload: plain_workload() };
    let _sidecar = world.a_custom_domain_goes_ready_and_both_replicas_serve_it();
    world.a_platform_domain_enforces_mtls_on_both_replicas();
    world.no_namespace_takes_what_is_anothers();
    world.the_other_replica_finishes_an_order_when_the_leader_is_killed();
    world.another_definition_of_domain_keeps_the_mirrored_status();
    world.deleting_the_route_removes_the_domain_and_its_secrets();
}

/// A Domain and its Route, whose Service has the same name.
fn domain(name: &str, host: &str, strategy: &str) -> [Value; 2] {
    let reference = json!({"name": name.split_once('/').unwrap().1});
    [
        object("Route", name, json!({"contract": {"host": host, "serviceUnitRef": reference}})),
        object(
            "Domain",
            name,
            json!({"contract": {"host": host, "routeRef": reference, "tlsStrategy": strategy}}),
        ),
    ]
}

impl World {
    #[track_caller]
    fn wait_for_phase(&self, name: &str, phase: &str, text: &str) -> Value {
        let ((namespace, name), mut domain) = (name.split_once('/').unwrap(), Value::Null);
        wait_for(&format!("{name} to be {phase} and say {text:?}"), Ok(()), || {
            domain = self.cluster.get(namespace, &format!("domain/{name}"));
            let status = &domain["status"];
            (status["phase"] == phase && status["message"].as_str().unwrap().contains(text))
                .then_some(())
                .ok_or(status["message"].clone())
        });
        domain
    }

    /// Does the kubelet's part: puts a Secret of `dev` in a folder.
    fn mount(&self, secret: &str) -> PathBuf {
        wait_long(secret, || !self.cluster.get("dev", &format!("secret/{secret}")).is_null());
        for key in self.cluster.get("dev", &format!("secret/{secret}"))["data"].as_object().unwrap().keys() {
            self.cluster.folder.write("template", format!("{{{{index .data \"{key}\" | base64decode}}}}"));
            let content = self
                .cluster
                .kubectl(&format!("get --namespace dev secret/{secret} --output go-template-file=template"));
            self.cluster.folder.write(&format!("{secret}/{key}"), &content.exits(0).stdout);
        }
        self.cluster.folder.path(secret)
    }

    fn a_custom_domain_goes_ready_and_both_replicas_serve_it(&self) -> Sidecar {
        self.cluster.try_apply(&domain("dev/bad", "*.test", "custom")).exits(1).reports("spec.contract.host");
        self.cluster.try_apply(&domain("dev/bad", "bad.test", "other")).exits(1).reports("tlsStrategy");
        self.cluster.kubectl("delete --namespace dev route/bad").exits(0);
        let address = pod_address();
        self.cluster.apply(&[service("dev/api", address), domain("dev/api", "api.test", "custom")].concat());
        self.wait_for_phase("dev/api", "Provisioning", "no TLS handshake");
        let sidecar = Sidecar::start_at(address, &self.mount("api-tls"), &self.workload, &[]);

        let domain = self.wait_for_phase("dev/api", "Ready", "");
        let (status, secret) = (&domain["status"], self.cluster.get("dev", "secret/api-tls"));
        assert_eq!(
            [&status["contract"]["phase"], &status["certificateRef"]["name"], &secret["type"]],
            ["Ready", "api-tls", "kubernetes.io/tls"]
        );
        assert_eq!(
            domain["metadata"]["ownerReferences"][0]["uid"],
            self.cluster.get("dev", "route/api")["metadata"]["uid"]
        );
        assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], domain["metadata"]["uid"]);
        self.cluster.kubectl("get --namespace dev domains").prints("api.test").prints("Ready");
        for replica in [&self.leader, &self.follower] {
            assert_eq!(
                tls::fetch(
                    replica.address,
                    "api.test",
                    tls::verifying_client(&self.pebble.issuing_root, None)
                )
                .as_deref(),
                Ok("hello")
            );
        }
        assert_eq!((self.pebble.orders(), self.pebble.accounts()), (1, 1));
        assert!(!self.follower.process.stderr().contains("now writes status"));
        sidecar
    }

    fn a_platform_domain_enforces_mtls_on_both_replicas(&self) {
        let (address, [route, mut domain]) =
            (pod_address(), domain("dev/inner", "inner.dev.test", "platform"));
        domain["spec"]["contract"]["mtls"] = json!({"enforced": true});
        self.cluster.apply(&[service("dev/inner", address), [route, domain]].concat());
        let (pair, identity) = (self.mount("inner-tls"), self.mount("inner-identity"));
        let ca = identity.join("ca.crt");
        let fetch = |replica: &Gateway, identity| {
            tls::fetch(replica.address, "inner.dev.test", tls::verifying_client(&ca, identity)).ok()
        };

        let open = Sidecar::start_at(address, &pair, &self.workload, &[]);
        self.wait_for_phase("dev/inner", "Provisioning", "gets no traffic");
        assert_eq!(
            [&self.leader, &self.follower].map(|replica| fetch(replica, Some(&identity))),
            [None, None]
        );
        drop(open);
        let flags =
            ["--client-ca", ca.to_str().unwrap(), "--allow", "spiffe://cluster.local/ns/dev/sa/inner"];
        let _strict = Sidecar::start_at(address, &pair, &self.workload, &flags);
        for replica in [&self.leader, &self.follower] {
            wait_for("an answer", Some("hello".to_owned()), || fetch(replica, Some(&identity)));
            assert_eq!(fetch(replica, None), None);
        }
        assert!(self.wait_for_phase("dev/inner", "Ready", "")["status"]["certificateRef"].is_null());
        self.cluster
            .kubectl("get --namespace snigate-system secrets")
            .prints("snigate-ca")
            .prints("snigate-acme-");
    }

    fn no_namespace_takes_what_is_anothers(&self) {
        let (address, mut theirs) = (pod_address(), object("Secret", "rival/held-tls", Value::Null));
        let _rival = Backend::named_at(address, "rival");
        theirs["data"] = json!({"precious": "eA=="});
        let objects = [
            &[theirs.clone(), tls_route("rival/grab", "api.test", "api")][..],
            &service("rival/api", address),
            &domain("rival/api", "api.test", "custom"),
            &service("rival/held", address),
            &domain("rival/held", "held.test", "custom"),
            &service("rival/inside", address),
            &domain("rival/inside", "x.own.test", "custom"),
        ];
        self.cluster.apply(&objects.concat());
        self.wait_for_phase("rival/api", "Failed", "taken");
        self.wait_for_phase("rival/held", "Failed", "left alone");
        self.wait_for_phase("rival/inside", "Pending", "no Gateway listener admits");
        assert_eq!(self.cluster.get("rival", "secret/held-tls")["data"], theirs["data"]);
        assert_eq!(
            tls::fetch(
                self.leader.address,
                "api.test",
                tls::verifying_client(&self.pebble.issuing_root, None)
            )
            .as_deref(),
            Ok("hello")
        );
        assert_eq!(self.pebble.orders(), 1);

        // The grant outlasts a moment without its Service.
        let service = self.cluster.get("dev", "service/api");
        self.cluster.kubectl("delete --namespace dev service/api").exits(0);
        assert_eq!(
            self.wait_for_phase("dev/api", "Failed", "no Service")["status"]["claimedHost"],
            "api.test"
        );
        self.cluster.apply(&[object("Service", "dev/api", json!({"ports": service["spec"]["ports"]}))]);
        self.wait_for_phase("dev/api", "Ready", "");

        // It also holds where the owner is a TLSRoute with a wildcard.
        let [_, owned] = domain("dev/wide", "x.wide.test", "custom");
        self.cluster.apply(&[tls_route("dev/wide", "*.wide.test", "api"), owned]);
        self.wait_for_phase("dev/wide", "Provisioning", "another certificate");
        self.cluster.apply(&[
            tls_route("rival/grab", "x.wide.test", "api"),
            tls_route("rival/marker", "marker.test", "api"),
        ]);
        self.leader.wait_until_served_by("marker.test", "rival");
        assert_eq!(self.leader.json("/explain?host=x.wide.test")["route"], "dev/wide");
        self.cluster.kubectl("delete --namespace dev tlsroute/wide").exits(0);
        self.cluster.kubectl("delete --namespace rival domains,tlsroutes --all").exits(0);
    }

    fn the_other_replica_finishes_an_order_when_the_leader_is_killed(&mut self) {
        let address = pod_address();
        self.cluster
            .apply(&[service("dev/late", address), domain("dev/late", "late.test", "custom")].concat());
        wait_until("the order", || self.pebble.orders() == 3);
        self.leader.process.signal(Signal::KILL);
        assert!(self.cluster.get("dev", "secret/late-tls").is_null());

        let _sidecar = Sidecar::start_at(address, &self.mount("late-tls"), &self.workload, &[]);
        self.wait_for_phase("dev/late", "Ready", "");
        assert!(
            self.cluster.get("snigate-system", "lease/snigate")["spec"]["holderIdentity"]
                .as_str()
                .unwrap()
                .starts_with("replica-2")
        );
        assert_eq!((self.pebble.orders(), self.pebble.accounts()), (4, 1));
    }

    fn another_definition_of_domain_keeps_the_mirrored_status(&self) {
        let free_form = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let patch = json!([{
            "op": "replace",
            "path": "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties",
            "value": {"conditions": {"type": "array", "items": free_form}, "contract": free_form},
        }]);
        self.cluster.folder.write("patch.json", patch.to_string());
        self.cluster
            .kubectl("patch crd/domains.networks.blanketops.dev --type=json --patch-file=patch.json")
            .exits(0);
        wait_until("the new schema", || self.cluster.get("dev", "domain/api")["status"]["phase"].is_null());

        let mut objects = domain("dev/pruned", "pruned.dev.test", "platform");
        objects[0]["spec"]["contract"]["enabled"] = false.into();
        self.cluster.apply(&objects);
        wait_for(
            "its status and its owner",
            ["Pending".into(), "False/RouteAbsent".into(), "pruned".into()],
            || {
                let domain = self.cluster.get("dev", "domain/pruned");
                let (status, owner) = (&domain["status"], &domain["metadata"]["ownerReferences"][0]);
                [
                    status["contract"]["phase"].clone(),
                    condition(status, "Ready").into(),
                    owner["name"].clone(),
                ]
            },
        );
    }

    fn deleting_the_route_removes_the_domain_and_its_secrets(&mut self) {
        self.cluster.kubectl("delete --namespace dev route/inner route/api route/pruned").exits(0);
        let left = || self.cluster.kubectl("get --namespace dev domains,secrets --output name").stdout;
        wait_long("the cascade", || left() == "domain.networks.blanketops.dev/late\nsecret/late-tls\n");
        self.follower.wait_until_served_by("api.test", "nobody");

        self.follower.process.signal(Signal::TERM);
        assert!(self.follower.process.wait().success());
        assert!(self.cluster.get("snigate-system", "lease/snigate")["spec"]["holderIdentity"].is_null());
    }
}
