//! A list that fails is not an empty list.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use serde_json::{Value, json};

use super::cluster::*;
use super::mock::{MockServer, Reply};
use crate::harness::*;

#[test]
fn errors_and_one_refusal_do_not_mean_no_domains() {
    let site = Site::start(&[]);
    site.expect_unready_after([500, 500, 403].map(Reply::Error));
    site.expect_closed_once_listed();
}

#[test]
fn refusals_by_a_server_that_lists_nothing_do_not_mean_no_domains() {
    let site = Site::start(&[]);
    site.wait_for_lists(1);
    site.refuses_all.store(true, Ordering::Relaxed);
    site.expect_unready_after([403, 403, 403, 403].map(Reply::Error));
    site.refuses_all.store(false, Ordering::Relaxed);
    site.expect_closed_once_listed();
}

#[test]
fn half_a_list_never_counts() {
    let site = Site::start(&[]);
    let [_, other] = domain("default/other", "other.test", "custom");
    site.expect_unready_after([
        Reply::Page(vec![other]),
        Reply::Error(403),
        Reply::Error(403),
        Reply::Error(403),
    ]);
    site.expect_closed_once_listed();
}

#[test]
fn domains_count_without_routes_and_secrets() {
    Site::start(&["routes", "secrets"]).expect_closed_once_listed();
}

#[test]
fn a_cluster_without_domains_is_served() {
    let site = Site::start(&["domains", "routes", "secrets"]);
    site.wait_until_ready();
    site.gateway.wait_for_log("going on without");
    assert_eq!(site.gateway.who_serves("shop.test"), "lax");
}

/// A gateway with routes for `shop.test` and `open.test`, to a backend that checks nobody.
/// Each list of Domains waits for the scenario's reply.
struct Site {
    gateway: Gateway,
    replies: mpsc::Sender<Reply>,
    domain_lists: Arc<AtomicUsize>,
    /// Makes the server answer 403 for every other kind, as one does while it starts.
    refuses_all: Arc<AtomicBool>,
    _server: MockServer,
    _backend: Backend,
}

impl Site {
    fn start(forbidden: &'static [&str]) -> Self {
        let (address, backend) = (free_address(), Backend::named("lax"));
        let [service, slice] = service("default/lax", backend.address);
        let route = |name: &str| {
            // A real server fills in these defaults.
            let mut route = tls_route(&format!("default/{name}"), &format!("{name}.test"), "lax");
            route["spec"]["parentRefs"][0]["group"] = "gateway.networking.k8s.io".into();
            route["spec"]["parentRefs"][0]["kind"] = "Gateway".into();
            route
        };
        let objects = [
            (
                "gatewayclasses",
                object("GatewayClass", "snigate", json!({"controllerName": "snigate.io/gateway"})),
            ),
            ("gateways", edge(&[listener("all", address.port(), None)])),
            ("namespaces", object("Namespace", "default", Value::Null)),
            ("tlsroutes", route("shop")),
            ("tlsroutes", route("open")),
            ("services", service),
            ("endpointslices", slice),
        ];
        let (replies, next_reply) = mpsc::channel();
        let (domain_lists, refuses_all) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let (next_reply, lists, refuses) =
            (Mutex::new(next_reply), domain_lists.clone(), refuses_all.clone());
        let server = MockServer::start(move |kind| {
            if forbidden.contains(&kind) {
                Reply::Error(403)
            } else if kind == "domains" {
                lists.fetch_add(1, Ordering::Relaxed);
                next_reply.lock().unwrap().recv().unwrap_or(Reply::Error(500))
            } else if refuses.load(Ordering::Relaxed) {
                Reply::Error(403)
            } else {
                Reply::List(
                    objects.iter().filter(|(of, _)| *of == kind).map(|(_, object)| object.clone()).collect(),
                )
            }
        });
        let gateway = server.spawn_gateway(address);
        Self { gateway, replies, domain_lists, refuses_all, _server: server, _backend: backend }
    }

    #[track_caller]
    fn wait_for_lists(&self, count: usize) {
        wait_for("lists of Domains", count, || self.domain_lists.load(Ordering::Relaxed));
    }

    #[track_caller]
    fn wait_until_ready(&self) {
        wait_for("readiness", 200, || self.gateway.status_of("/readyz"));
    }

    /// The gateway has judged a reply by the time that it asks again.
    #[track_caller]
    fn expect_unready_after(&self, replies: impl IntoIterator<Item = Reply>) {
        for (earlier, reply) in replies.into_iter().enumerate() {
            self.replies.send(reply).unwrap();
            self.wait_for_lists(earlier + 2);
            assert_eq!(self.gateway.status_of("/readyz"), 503);
            assert!(!is_listening(self.gateway.address));
        }
    }

    /// Lists a Domain that enforces mTLS for `shop.test`.
    #[track_caller]
    fn expect_closed_once_listed(&self) {
        let [_, domain] = enforced_domain("default/shop", "shop.test", "custom");
        self.replies.send(Reply::List(vec![domain])).unwrap();
        self.wait_until_ready();
        assert_eq!(["shop.test", "open.test"].map(|host| self.gateway.who_serves(host)), ["nobody", "lax"]);
    }
}

#[test]
fn a_list_that_is_never_answered_is_given_up_and_reported() {
    let site = Site::start(&[]);
    wait_long("a warning", || site.gateway.process.stderr().contains("didn't answer a list within 15s"));
    site.wait_for_lists(2);
    site.gateway.ask(&["status"]).prints("cluster: STALE").prints("can't watch domains");
}
