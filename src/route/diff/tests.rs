//! A diff of random configurations against what their indexes do with hellos.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::summary::Summary;
use super::whole::Diff;
use crate::model::hostname::{Hostname, NamePattern};
use crate::model::{Endpoints, Routing};
use crate::protocol::{AlpnList, Hello};
use crate::route::index::{Choice, Index};
use crate::route::outline::{Loaded, Outline};
use crate::route::tests::{IDS, random_model, random_name};

/// A model, and the same with a route or a rule less, or with its rules in another order.
fn neighbours(rng: &mut StdRng) -> [Routing; 2] {
    let mut pair: [Routing; 2] = std::array::repeat(random_model(rng));
    let edited = &mut pair[rng.random_range(0..2)].routes;
    let at = rng.random_range(0..edited.len());
    match rng.random_range(0..3) {
        0 => drop(edited.remove(at)),
        1 => drop(edited[at].rules.remove(0)),
        _ => edited[at].rules.reverse(),
    }
    for route in pair.iter_mut().flat_map(|routing| &mut routing.routes) {
        for (number, rule) in route.rules.iter_mut().enumerate() {
            rule.number = number;
        }
    }
    pair
}

/// The route and the rule that take a hello, as a diff's JSON has them.
fn place(routing: &Routing, hello: &Hello) -> Value {
    match Index::build(routing)[0].lookup(hello) {
        Ok(Choice { route, rule }) => json!([routing.routes[route].id.label(), rule]),
        Err(_) => json!([null, null]),
    }
}

#[test]
fn a_hello_that_lands_elsewhere_is_covered_by_a_change_and_a_summary_agrees() {
    let (endpoints, mut moved) = (Endpoints::default(), 0);
    for seed in 0..1000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let [before, after] = &neighbours(rng);
        let [old, new] =
            [before, after].map(|routing| Loaded { routing, endpoints: &endpoints, domains: &[] });
        let sent: Outline = serde_json::from_value(json!(old.lazy_outline())).unwrap();
        let (kept, next) = (old.outline(), new.outline());
        assert!(Diff::new(&sent, &kept).is_empty(), "seed {seed}");

        let diff = Diff::new(&sent, &next);
        assert_eq!(Summary::new(old, new), Summary::of(&diff), "seed {seed}");
        let changes = json!(diff.names);
        let changes = changes.as_array().unwrap();
        for change in changes {
            let name = change["name"].as_str().unwrap();
            let ids = change["alpn"].as_array().unwrap().iter().map(|id| id.as_str().unwrap().as_bytes());
            let hello =
                Hello { name: Hostname::parse(&name.replace('*', "zz")).ok(), alpn: AlpnList::from_ids(ids) };
            for (routing, said) in [(before, &change["before"]), (after, &change["after"])] {
                assert_eq!(
                    json!([said["route"], said["rule"]]),
                    place(routing, &hello),
                    "seed {seed}: {change}"
                );
            }
        }
        let named: BTreeSet<_> = changes.iter().map(|change| change["name"].as_str().unwrap()).collect();
        for _ in 0..20 {
            let (name, id) = (random_name(rng), IDS.choose(rng).filter(|_| rng.random_bool(0.5)));
            let hello =
                Hello { name: Some(name.clone()), alpn: AlpnList::from_ids(id.map(|id| id.as_bytes())) };
            if place(before, &hello) != place(after, &hello) {
                moved += 1;
                let exact = NamePattern::Exact(name);
                let mut covering = exact.with_wider();
                assert!(
                    covering.any(|pattern| named.contains(&*pattern.to_string())),
                    "seed {seed}: {hello:?}"
                );
            }
        }
    }
    assert!(moved > 1000, "the cases were too easy");
}
