//! A diff of random configurations against what their indexes do with hellos.

use std::net::IpAddr;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{Diff, Summary};
use crate::model::{
    ActionTarget, Condition, Endpoints, Guards, Hostname, Kind, Match, NamePattern, Networks, ObjectId,
    Route, Routing, Section,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::tests::{IDS, random_client, random_model, random_name};
use crate::route::{Choice, Index, Miss};
use crate::view::{Loaded, View};

fn seeds() -> u64 {
    std::env::var("SNIGATE_TEST_SEEDS").map_or(300, |seeds| seeds.parse().unwrap())
}

/// A model, and the same with a route or a rule less, with its rules in another order, or with a `client` less.
fn neighbours(rng: &mut StdRng) -> [Routing; 2] {
    let mut pair: [Routing; 2] = std::array::repeat(random_model(rng));
    let edited = &mut pair[rng.random_range(0..2)].routes;
    let at = rng.random_range(0..edited.len());
    match rng.random_range(0..4) {
        0 => drop(edited.remove(at)),
        1 => drop(Arc::make_mut(&mut edited[at]).rules.remove(0)),
        2 => Arc::make_mut(&mut edited[at]).rules.reverse(),
        _ => open_to_all_clients(Arc::make_mut(&mut edited[at])),
    }
    for route in pair.iter_mut().flat_map(|routing| &mut routing.routes).map(Arc::make_mut) {
        for (number, rule) in route.rules.iter_mut().enumerate() {
            rule.number = number;
        }
    }
    pair
}

/// Takes `client` off the first match of each rule.
fn open_to_all_clients(route: &mut Route) {
    for rule in &mut route.rules {
        let mut matches = rule.hello_matches().to_vec();
        matches.iter_mut().take(1).for_each(|first| first.clients = None);
        rule.condition = Condition::Hello(matches.into());
    }
}

fn index(routing: &Routing) -> Index {
    Index::build(routing).remove(0)
}

/// The route and the rule that take a hello, as a diff's JSON has them.
fn place((routing, index): &(&Routing, Index), hello: &Hello, client: Option<IpAddr>) -> Value {
    match index.lookup(hello, client) {
        Ok(Choice { route, rule }) => json!([routing.routes[route].label, rule]),
        Err(_) => json!([null, null]),
    }
}

#[test]
fn a_hello_that_lands_elsewhere_is_covered_by_a_change_and_a_summary_agrees() {
    let endpoints = Endpoints::default();
    let mut moved = 0;
    for seed in 0..seeds() {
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
        let [before, after] = &[before, after].map(|routing| (routing, index(routing)));
        let said =
            |change: &Value| ["before", "after"].map(|at| json!([change[at]["route"], change[at]["rule"]]));
        let places = |hello: &Hello, client| [before, after].map(|side| place(side, hello, client));
        // No one name stands for all those of a pattern.
        for change in changes.iter().filter(|change| change["also"].is_null()) {
            let Some(name) = change["name"].as_str().filter(|name| !name.starts_with('~')) else { continue };
            let ids = change["alpn"].as_array().unwrap().iter().map(|id| id.as_str().unwrap().as_bytes());
            let hello =
                Hello { name: Hostname::parse(&name.replace('*', "zz")).ok(), alpn: AlpnList::from_ids(ids) };
            let client = change["client"].as_str().map(|client| client.parse().unwrap());
            assert_eq!(said(change), places(&hello, client), "seed {seed}: {change}");
        }
        let listed = |change: &Value| serde_json::from_value(change["name"].clone()).unwrap();
        let listed: Vec<NamePattern> = changes.iter().map(listed).collect();
        for _ in 0..20 {
            let id = IDS.choose(rng).filter(|_| rng.random_bool(0.5));
            let hello =
                Hello { name: Some(random_name(rng)), alpn: AlpnList::from_ids(id.map(|id| id.as_bytes())) };
            let client = random_client(rng);
            let [was, is] = places(&hello, Some(client));
            if was != is {
                moved += 1;
                let is_named = listed.iter().any(|name| name.matches(hello.name.as_ref()));
                assert!(is_named, "seed {seed}: {hello:?} from {client}, {was} to {is}");
            }
        }
    }
    assert!(moved > 300, "the cases were too easy");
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
    let mut widened = 0;
    for seed in 0..seeds() {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut pair = neighbours(rng);
        // The guard follows from the matches, so it stays with its rule.
        for rule in pair
            .iter_mut()
            .flat_map(|routing| &mut routing.routes)
            .flat_map(|route| &mut Arc::make_mut(route).rules)
        {
            rule.action.guards = (rule.hello_matches().len() == 1).then(|| allowing("10.0.0.0/8").into());
        }
        let is_marked = !widenings(&pair[0], &pair[1]).is_empty();
        let indexed = pair.each_ref().map(|routing| (routing, index(routing)));
        for _ in 0..20 {
            let outsider = random_client(rng);
            let ids = IDS.into_iter().filter(|_| rng.random_bool(0.4)).map(str::as_bytes);
            let hello = Hello { alpn: AlpnList::from_ids(ids), name: Some(random_name(rng)) };
            let admitted = indexed.each_ref().map(|(routing, index)| {
                let Choice { route, rule } = index.lookup(&hello, Some(outsider)).ok()?;
                let guards = &routing.routes[route].rules[rule].action.guards;
                Some(guards.as_ref().is_none_or(|own| own.admits(outsider)))
            });
            if admitted == [Some(false), Some(true)] {
                widened += 1;
                assert!(is_marked, "seed {seed}: {hello:?} from {outsider}");
            }
        }
    }
    assert!(widened > 30, "the cases were too easy");
}

#[test]
fn a_client_whom_every_match_of_a_name_left_out_and_one_now_takes_is_marked() {
    let mut widened = 0;
    for seed in 0..seeds() {
        let rng = &mut StdRng::seed_from_u64(seed);
        let [before, mut after]: [Routing; 2] = std::array::repeat(random_model(rng));
        open_to_all_clients(Arc::make_mut(&mut after.routes[0]));
        let [old, new] = [&before, &after].map(index);
        for _ in 0..20 {
            let hello =
                Hello { name: Some(random_name(rng)), alpn: AlpnList::from_ids(IDS.map(str::as_bytes)) };
            let client = Some(random_client(rng));
            if old.lookup(&hello, client) == Err(Miss::Client) && new.lookup(&hello, client).is_ok() {
                widened += 1;
                assert!(!widenings(&before, &after).is_empty(), "seed {seed}: {hello:?} from {client:?}");
                break;
            }
        }
    }
    assert!(widened > 10, "the cases were too easy");
}

/// Files have no listeners of a Gateway, and `diff` neither skips a file nor closes a rule.
#[test]
fn what_only_a_gateway_can_have_closed_widens_as_it_opens() {
    let with = |edit: &dyn Fn(&mut Routing)| {
        let mut routing = random_model(&mut StdRng::seed_from_u64(0));
        routing.routes.truncate(1);
        Arc::make_mut(&mut routing.routes[0]).rules.truncate(1);
        Arc::make_mut(&mut routing.routes[0]).rules[0].condition =
            Condition::Hello(Match::of_names(vec![NamePattern::Any]));
        edit(&mut routing);
        routing
    };
    let behind = |network| {
        let id = ObjectId::unscoped(Kind::GatewayListener, "tls");
        let section = Arc::new(Section { id, guards: allowing(network).into(), idle_timeout: None });
        with(&|routing| Arc::make_mut(&mut routing.routes[0]).rules[0].action.section = Some(section.clone()))
    };
    let open = with(&|_| {});
    let fenced = with(&|routing| routing.ingresses[0].fences.extend(NamePattern::parse("a.test")));
    let refusing =
        with(&|routing| Arc::make_mut(&mut routing.routes[0]).rules[0].action.target = ActionTarget::Refuse);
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
