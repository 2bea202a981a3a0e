//! A list that fails is not an empty list.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use super::cluster::*;
use super::mock::{GATEWAY_KINDS, MockServer, Reply};
use crate::harness::*;

#[test]
fn errors_and_one_refusal_do_not_mean_no_domains() {
    let site = Site::start(&[]);
    site.server.set_domain_crds(false);
    site.expect_unready_after([500, 500, 403].map(Reply::Error));
    site.expect_closed_once_listed();
}

#[test]
fn refusals_by_a_server_that_lists_nothing_do_not_mean_no_domains() {
    let site = Site::start(&[]);
    site.server.set_domain_crds(false);
    site.wait_for_lists(1);
    site.refuses_all.store(true, Ordering::Relaxed);
    site.expect_unready_after([403, 403, 403, 403].map(Reply::Error));
    site.refuses_all.store(false, Ordering::Relaxed);
    site.expect_closed_once_listed();
}

#[test]
fn half_a_list_never_counts() {
    let site = Site::start(&[]);
    site.server.set_domain_crds(false);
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
fn a_kind_that_may_not_be_listed_is_never_taken_for_empty() {
    static KINDS: [&str; 8] = [
        "domains",
        "routes",
        "secrets",
        "listenerpolicies",
        "routepolicies",
        "backendpolicies",
        "tlsroutes",
        "services",
    ];
    let sites = KINDS.each_ref().map(|kind| Site::start(std::slice::from_ref(kind)));
    for site in &sites {
        site.replies.send(Reply::List(Vec::new())).unwrap();
    }
    for (kind, site) in KINDS.into_iter().zip(sites) {
        // Three refusals in a row are enough for a kind without a CRD, and Secrets are listed by two watches.
        wait_long("more refusals", || site.refusals.load(Ordering::Relaxed) > 8);
        assert_eq!(site.gateway.status_of("/readyz"), 503, "{kind}");
        assert!(!is_listening(site.gateway.address), "{kind}");
        let error = site.gateway.json("/status")["cluster"]["error"].to_string();
        assert!(error.contains(&format!("can't watch {kind}")) && error.contains("RBAC"), "{error}");
        assert_eq!(error.contains("--domains off"), KINDS[..3].contains(&kind), "{error}");
    }
}

#[test]
fn a_cluster_without_the_crd_has_no_domains_until_it_gets_one() {
    let site = Site::start(&["domains", "routes", "secrets"]);
    site.server.set_domain_crds(false);
    site.wait_until_ready();
    site.gateway.wait_for_log("going on without");
    assert_eq!(site.gateway.who_serves("shop.test"), "lax");

    site.server.set_domain_crds(true);
    wait_long("an error", || site.gateway.json("/status")["cluster"]["error"].to_string().contains("RBAC"));
    site.server.apply(tls_route("default/new", "new.test", "lax"));
    site.gateway.wait_for_log("the cluster hasn't been read whole");
    assert_eq!(["shop.test", "new.test"].map(|host| site.gateway.who_serves(host)), ["lax", "nobody"]);
}

#[test]
fn domains_off_needs_no_right_to_them() {
    let site = Site::start_with(&["domains", "routes", "secrets"], &["--domains=off"]);
    site.wait_until_ready();
    assert_eq!(site.gateway.who_serves("shop.test"), "lax");
    assert_eq!(site.refusals.load(Ordering::Relaxed), 0);
}

#[test]
fn ingresses_are_served_without_gateway_api_only_if_a_ready_server_lacks_it() {
    // What lists of Gateway API's kinds and `/readyz` answer, whether discovery shows the kinds, and the outcome.
    let cases = [
        (404, 200, false, "shop"),
        (403, 200, false, "shop"),
        (403, 200, true, "unready"),
        (404, 200, true, "unready"),
        (500, 200, false, "unready"),
        (404, 500, false, "unready"),
    ];
    let backend = Backend::named("shop");
    let objects =
        [&service("default/shop", backend.address)[..], &[ingress("default/shop", "shop.test", &[])]]
            .concat();
    let sites = cases.map(|(list, readiness, is_discovered, _)| {
        let lists = Arc::new(AtomicUsize::new(0));
        let counted = lists.clone();
        let server = MockServer::scripted(&objects, move |kind| {
            counted.fetch_add((kind == "gateways").into(), Ordering::Relaxed);
            let unready = (kind == "readyz" && readiness != 200).then_some(readiness);
            GATEWAY_KINDS.contains(&kind).then_some(list).or(unready).map(Reply::Error)
        });
        server.set_gateway_api(is_discovered);
        let address = free_address();
        let gateway = server.spawn_gateway(
            address,
            &["--ingress-class=nginx", &format!("--ingress-port={}", address.port())],
        );
        (gateway, lists, server)
    });
    for (case, (gateway, lists, _)) in cases.iter().zip(&sites) {
        let is_ready = || gateway.status_of("/readyz") == 200;
        // Three refusals in a row are enough for a kind without a CRD.
        wait_long("a verdict", || is_ready() || (case.3 == "unready" && lists.load(Ordering::Relaxed) > 5));
        let outcome = if is_ready() { gateway.who_serves("shop.test") } else { "unready".to_owned() };
        assert_eq!(outcome, case.3, "{case:?}");
    }
}

/// A gateway with routes for `shop.test` and `open.test`, to a backend that checks nobody.
/// Each list of Domains waits for the scenario's reply.
struct Site {
    gateway: Gateway,
    replies: mpsc::Sender<Reply>,
    domain_lists: Arc<AtomicUsize>,
    /// How often a forbidden kind was listed.
    refusals: Arc<AtomicUsize>,
    /// Makes the server answer 403 for every other kind, as one does while it starts.
    refuses_all: Arc<AtomicBool>,
    server: MockServer,
    _backend: Backend,
}

impl Site {
    fn start(forbidden: &'static [&str]) -> Self {
        Self::start_with(forbidden, &[])
    }

    fn start_with(forbidden: &'static [&str], flags: &[&str]) -> Self {
        let address = free_address();
        let backend = Backend::named("lax");
        let [service, slice] = service("default/lax", backend.address);
        let objects = [
            edge(&[listener("all", address.port(), None)]),
            tls_route("default/shop", "shop.test", "lax"),
            tls_route("default/open", "open.test", "lax"),
            service,
            slice,
        ];
        let (replies, next_reply) = mpsc::channel();
        let domain_lists = Arc::new(AtomicUsize::new(0));
        let refusals = Arc::new(AtomicUsize::new(0));
        let refuses_all = Arc::new(AtomicBool::new(false));
        let server = MockServer::scripted(&objects, {
            let next_reply = Mutex::new(next_reply);
            let domain_lists = domain_lists.clone();
            let refusals = refusals.clone();
            let refuses_all = refuses_all.clone();
            move |kind| {
                if forbidden.contains(&kind) {
                    refusals.fetch_add(1, Ordering::Relaxed);
                    Some(Reply::Error(403))
                } else if kind == "domains" {
                    domain_lists.fetch_add(1, Ordering::Relaxed);
                    Some(next_reply.lock().unwrap().recv().unwrap_or(Reply::Error(500)))
                } else {
                    refuses_all.load(Ordering::Relaxed).then_some(Reply::Error(403))
                }
            }
        });
        let gateway = server.spawn_gateway(address, flags);
        Self { gateway, replies, domain_lists, refusals, refuses_all, server, _backend: backend }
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
