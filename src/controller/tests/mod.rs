//! The controller under random edits, without sockets.

mod incremental;
mod served;
mod world;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::served::{Served, demands_certificate, seeds};
use self::world::{HOSTS, Object, World};
use crate::domain::store::ClaimRecord;
use crate::model::Kind;
use crate::source::files::OnError;

/// By the manual's words: the DeploymentConfig of that name in the narrowest scope that encloses the route's.
fn named_endpoint(route: &Object, objects: &[&Object]) -> SocketAddr {
    let encloses = |outer: &str, inner: &str| outer.is_empty() || outer == inner;
    let candidates = objects.iter().filter(|object| {
        (object.kind, object.name) == (Kind::DeploymentConfig, route.refers_to)
            && encloses(object.scope.0, route.scope.0)
            && encloses(object.scope.1, route.scope.1)
    });
    candidates.max_by_key(|object| object.id().scope().key_count()).unwrap().endpoint()
}

fn full_name(domain: &Object) -> String {
    format!("{}/{}", domain.id().scope().namespace(), domain.name)
}

/// How often each hard case came up, so that the test can't pass by never meeting it.
#[derive(Debug, Default)]
struct Tally {
    refused: usize,
    kept_table: usize,
    with_gaps: usize,
    enforced_open: usize,
    enforced_closed: usize,
    spelt_out: usize,
}

fn play(seed: u64, on_error: OnError, tally: &mut Tally) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let folder = tempfile::tempdir().unwrap();
    let mut world = World::new(rng);
    let mut contents = HashMap::new();
    let mut served = Served::start(folder.path(), on_error, &ClaimRecord::default());
    // The enforced Domains that have been granted their host, and have been in the folder ever since.
    let mut protected: BTreeSet<(String, String)> = BTreeSet::new();
    let mut last_good = world.clone();
    for step in 0..80 {
        for _ in 0..rng.random_range(1..3) {
            world.edit(rng);
        }
        world.save(folder.path(), &mut contents);
        let context = format!("seed {seed}, step {step}");
        protected.retain(|(name, host)| {
            let named = |object: &&Object| object.kind == Kind::Domain && full_name(object) == *name;
            matches!(world.objects.iter().filter(named).collect::<Vec<_>>()[..], [only] if only.is_on && only.host == host)
        });

        let before = served.answers();
        let is_restart = rng.random_bool(0.1);
        let mut restarted = Served::start(folder.path(), on_error, &served.record);
        let Ok(is_new_table) = (if is_restart { restarted.reload() } else { served.reload() }) else {
            assert_eq!(served.answers(), before, "{context}");
            tally.refused += 1;
            if rng.random_bool(0.8) {
                world = last_good.clone();
            }
            continue;
        };
        if is_restart {
            served = restarted;
        } else if !served.has_skipped {
            restarted.reload().expect(&context);
            assert_eq!(
                without_memory(&served.table.routing),
                without_memory(&restarted.table.routing),
                "{context}"
            );
            assert_eq!(served.answers(), restarted.answers(), "{context}");
        } else {
            // What is skipped depends on what was served before, so only the table can be built afresh.
            restarted.compile_like(&served);
            assert_eq!(served.answers(), restarted.answers(), "{context}");
        }
        if !served.has_skipped || rng.random_bool(0.3) {
            last_good = world.clone();
        } else if rng.random_bool(0.3) {
            world = last_good.clone();
        }

        let granted = served.domains.iter().filter(|(domain, claim)| domain.mtls && claim.has_host());
        protected.extend(granted.map(|(domain, _)| (domain.name.to_string(), domain.host.to_string())));
        let objects: Vec<_> =
            served.history.versions.values().flat_map(|version| &contents[&version.bytes.to_vec()]).collect();
        for answer in served.answers() {
            let route = objects.iter().find(|object| object.id() == answer.route).expect(&context);
            assert_eq!(answer.endpoints, [named_endpoint(route, &objects)], "{context}: {answer:?}");

            let owns_enforced = |domain: &&Object| {
                (domain.kind, domain.is_on, domain.host, domain.refers_to)
                    == (Kind::Domain, true, answer.host, route.name)
                    && domain.id().scope().namespace() == route.id().scope().namespace()
            };
            let has_rival_domain = served.domains.iter().any(|(domain, claim)| {
                !domain.mtls && claim.has_host() && domain.host.as_str() == answer.host
            });
            let is_shadowed = route.kind == Kind::TlsRoute
                && objects
                    .iter()
                    .any(|other| other.kind == Kind::Route && full_name(other) == full_name(route));
            if protected.iter().any(|(_, host)| host == answer.host)
                || (objects.iter().any(owns_enforced) && !has_rival_domain && !is_shadowed)
            {
                assert!(
                    answer.reachable.iter().all(demands_certificate),
                    "{context}: {answer:?} in {world:#?}"
                );
                *if answer.reachable.is_empty() {
                    &mut tally.enforced_closed
                } else {
                    &mut tally.enforced_open
                } += 1;
            }
        }
        tally.spelt_out +=
            served.table.routing.routes.iter().filter(|route| route.label.ends_with(')')).count();
        tally.kept_table += usize::from(!is_new_table);
        tally.with_gaps += usize::from(!served.history.gaps.is_empty());
    }
}

#[tokio::test]
async fn no_sequence_of_edits_misroutes_a_hello_or_opens_an_enforced_host() {
    let mut tally = Tally::default();
    for seed in 0..seeds(12) {
        play(seed, OnError::Refuse, &mut tally);
        play(seed, OnError::Skip, &mut tally);
    }
    let Tally { refused, kept_table, with_gaps, enforced_open, enforced_closed, spelt_out } = tally;
    let rarest =
        [refused, kept_table, with_gaps, enforced_open, enforced_closed, spelt_out].into_iter().min();
    assert!(rarest > Some(5), "the cases were too easy: {tally:?}");
}

#[tokio::test]
async fn an_endpoint_change_parses_one_file_and_compiles_no_table() {
    let manifests = |host: &str, port: u16| {
        let head = |kind| {
            format!("---\napiVersion: lowops.manifests.v1\nkind: {kind}\nmetadata: {{name: {host}}}\n")
        };
        let rule = format!(
            "{{matches: {{sniHost: {host}}}, action: {{destinations: {{deploymentConfig: {host}}}}}}}"
        );
        format!(
            "{}spec: {{rules: {rule}}}\n{}spec: {{endpoints: 192.0.2.1:{port}}}\n",
            head("TlsRoute"),
            head("DeploymentConfig")
        )
    };
    for on_error in [OnError::Refuse, OnError::Skip] {
        let folder = tempfile::tempdir().unwrap();
        let save = |host: &str, port| {
            std::fs::write(folder.path().join(format!("{host}.yaml")), manifests(host, port)).unwrap()
        };
        let mut served = Served::start(folder.path(), on_error, &ClaimRecord::default());
        save(HOSTS[0], 1);
        save(HOSTS[1], 2);
        assert!(served.reload().unwrap());
        let before = served.history.versions.clone();

        save(HOSTS[1], 33);
        assert!(!served.reload().unwrap());

        let is_reused =
            before.iter().map(|(path, old)| Arc::ptr_eq(&old.file, &served.history.versions[path].file));
        assert_eq!(is_reused.collect::<Vec<_>>(), [true, false]);
        assert_eq!(
            served.answers().iter().map(|answer| answer.endpoints[0].port()).collect::<Vec<_>>(),
            [1, 1, 33, 33]
        );
    }
}

/// A closed host remembers the backends that it had, which a restart can't know.
fn without_memory(routing: &crate::model::Routing) -> crate::model::Routing {
    let mut routing = routing.clone();
    for policy in routing.hosts.iter_mut().filter(|policy| policy.access == crate::model::Access::Closed) {
        policy.backends.clear();
    }
    routing
}
