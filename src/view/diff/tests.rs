//! A diff of random configurations against what their indexes do with hellos.

use std::collections::BTreeSet;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{Diff, Summary};
use crate::model::{
    ActionTarget, Condition, Endpoints, Guards, Hostname, Kind, Match, NamePattern, Networks, ObjectId,
    Routing, Section,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::tests::{IDS, random_model, random_name};
use crate::route::{Choice, Index};
use crate::view::{Loaded, View};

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
    match Index::build(routing)[0].lookup(hello, None) {
        Ok(Choice { route, rule }) => json!([routing.routes[route].label, rule]),
        Err(_) => json!([null, null]),
    }
}

#[test]
fn a_hello_that_lands_elsewhere_is_covered_by_a_change_and_a_summary_agrees() {
    let endpoints = Endpoints::default();
    let mut moved = 0;
    for seed in 0..1000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let [before, after] = &neighbours(rng);
        let [old, new] =
            [before, after].map(|routing| Loaded { routing, endpoints: &endpoints, domains: &[] });
        let sent: View = serde_json::from_value(json!(old.lazy_view())).unwrap();
        let next = new.view();
        assert!(Diff::new(&sent, &old.view()).is_empty(), "seed {seed}");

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
                let said = json!([said["route"], said["rule"]]);
                assert_eq!(said, place(routing, &hello), "seed {seed}: {change}");
            }
        }
        let named: BTreeSet<_> = changes.iter().map(|change| change["name"].as_str().unwrap()).collect();
        for _ in 0..20 {
            let name = random_name(rng);
            let id = IDS.choose(rng).filter(|_| rng.random_bool(0.5));
            let hello =
                Hello { name: Some(name.clone()), alpn: AlpnList::from_ids(id.map(|id| id.as_bytes())) };
            if place(before, &hello) != place(after, &hello) {
                moved += 1;
                let exact = NamePattern::Exact(name);
                let is_named = exact.with_wider().any(|pattern| named.contains(&*pattern.to_string()));
                assert!(is_named, "seed {seed}: {hello:?}");
            }
        }
    }
    assert!(moved > 1000, "the cases were too easy");
}

/// The fields, and the names, of the changes that are marked.
fn widenings(before: &Routing, after: &Routing) -> Vec<String> {
    let endpoints = &Endpoints::default();
    let [before, after] = [before, after].map(|routing| Loaded { routing, endpoints, domains: &[] }.view());
    let diff = Diff::new(&before, &after).with_widenings();
    let names =
        diff.names.iter().filter(|change| change.widening.is_some()).map(|change| change.name.clone());
    let settings = diff.settings.iter().filter(|change| change.widening.is_some());
    names.chain(settings.filter_map(|change| change.field.clone())).collect()
}

fn allowing(network: &str) -> Guards {
    Guards { allow: Some(Networks::new(vec![network.parse().unwrap()])), ..Guards::default() }
}

#[test]
fn a_hello_that_a_rule_refused_and_another_admits_is_marked() {
    let outsider = "192.0.2.1".parse().unwrap();
    let mut widened = 0;
    for seed in 0..1000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut pair = neighbours(rng);
        // The guard follows from the matches, so it stays with its rule.
        for rule in pair.iter_mut().flat_map(|routing| &mut routing.routes).flat_map(|route| &mut route.rules)
        {
            rule.action.guards = (rule.hello_matches().len() == 1).then(|| allowing("10.0.0.0/8").into());
        }
        let is_marked = !widenings(&pair[0], &pair[1]).is_empty();
        for _ in 0..20 {
            let ids = IDS.into_iter().filter(|_| rng.random_bool(0.4)).map(str::as_bytes);
            let hello = Hello { alpn: AlpnList::from_ids(ids), name: Some(random_name(rng)) };
            let admitted = pair.each_ref().map(|routing| {
                let Choice { route, rule } = Index::build(routing)[0].lookup(&hello, None).ok()?;
                let guards = &routing.routes[route].rules[rule].action.guards;
                Some(guards.as_ref().is_none_or(|own| own.admits(outsider)))
            });
            if admitted == [Some(false), Some(true)] {
                widened += 1;
                assert!(is_marked, "seed {seed}: {hello:?}");
            }
        }
    }
    assert!(widened > 100, "the cases were too easy");
}

/// Files have no listeners of a Gateway, and `diff` neither skips a file nor closes a rule.
#[test]
fn what_only_a_gateway_can_have_closed_widens_as_it_opens() {
    let with = |edit: &dyn Fn(&mut Routing)| {
        let mut routing = random_model(&mut StdRng::seed_from_u64(0));
        routing.routes.truncate(1);
        routing.routes[0].rules.truncate(1);
        routing.routes[0].rules[0].condition = Condition::Hello(Match::of_names(vec![NamePattern::Any]));
        edit(&mut routing);
        routing
    };
    let behind = |network| {
        let id = ObjectId::unscoped(Kind::GatewayListener, "tls");
        let section = Arc::new(Section { id, guards: allowing(network).into(), idle_timeout: None });
        with(&|routing| routing.routes[0].rules[0].action.section = Some(section.clone()))
    };
    let open = with(&|_| {});
    let fenced = with(&|routing| routing.ingresses[0].fences.extend(NamePattern::parse("a.test")));
    let refusing = with(&|routing| routing.routes[0].rules[0].action.target = ActionTarget::Refuse);
    for (before, after, marked) in [
        (&behind("10.1.0.0/16"), &behind("10.0.0.0/8"), &["allow", "listener.allow"][..]),
        (&behind("10.0.0.0/8"), &open, &["allow", "listener"]),
        (&refusing, &open, &["allow", "refuse"]),
        (&fenced, &open, &["fences"]),
        (&with(&|routing| routing.ingresses[0].exact_names_only = true), &open, &["exactNamesOnly"]),
    ] {
        assert_eq!(widenings(before, after), marked);
        assert_eq!(widenings(after, before), [""; 0]);
    }
}
