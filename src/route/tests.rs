//! The index against a word-for-word reading of the rules.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{Choice, Index, Miss};
use crate::model::{
    ActionSpec, Hostname, Ingress, Kind, Match, NamePattern, NameRegex, Networks, ObjectId, Route,
    RouteBuilder, Routing,
};
use crate::protocol::{AlpnList, Hello};

pub const IDS: [&str; 3] = ["h2", "http/1.1", "acme-tls/1"];

/// Some cover a wildcard or another pattern, and some only overlap those. None tells `zz` from other unlisted labels.
static PATTERNS: LazyLock<[NameRegex; 5]> = LazyLock::new(|| {
    [r".*\.a", r"a\..*", "[ab]+", r".*\.a?b", r"[ab]\.[ab]"].map(|text| NameRegex::parse(text).unwrap())
});
const NETWORKS: [&str; 3] = ["10.0.0.0/8", "10.1.0.0/16", "192.0.2.0/24"];

pub fn random_client(rng: &mut StdRng) -> IpAddr {
    ["10.1.0.1", "10.2.0.1", "192.0.2.1", "198.51.100.1"].choose(rng).unwrap().parse().unwrap()
}

pub fn random_name(rng: &mut StdRng) -> Hostname {
    let labels: Vec<_> =
        (0..rng.random_range(1..4)).map(|_| *["a", "b", "ab"].choose(rng).unwrap()).collect();
    Hostname::parse(&labels.join(".")).unwrap()
}

fn random_ids(rng: &mut StdRng) -> Vec<&'static str> {
    IDS.into_iter().filter(|_| rng.random_bool(0.3)).collect()
}

fn some<T>(rng: &mut StdRng, most: usize, mut make: impl FnMut(&mut StdRng) -> T) -> Vec<T> {
    (0..rng.random_range(1..=most)).map(|_| make(rng)).collect()
}

fn random_match(rng: &mut StdRng) -> Match {
    let names = some(rng, 2, |rng| match rng.random_range(0..20) {
        0 => NamePattern::Any,
        1 => NamePattern::NoSni,
        2..9 => NamePattern::Below(random_name(rng)),
        9..12 => NamePattern::Regex(PATTERNS.choose(rng).unwrap().clone()),
        _ => NamePattern::Exact(random_name(rng)),
    });
    let network = NETWORKS.choose(rng).filter(|_| rng.random_bool(0.25));
    let clients = network.map(|network| Arc::new(Networks::new(vec![network.parse().unwrap()])));
    Match { names: names.into(), alpn: random_ids(rng).into_iter().map(Into::into).collect(), clients }
}

/// Drops matches that another route already has, which validation would refuse.
pub fn random_model(rng: &mut StdRng) -> Routing {
    let clash = |a: &Match, b: &Match| {
        a.names.iter().any(|name| b.names.contains(name))
            && (a.alpn.iter().any(|id| b.alpn.contains(id)) || (a.alpn.is_empty() && b.alpn.is_empty()))
            && match (&a.clients, &b.clients) {
                (Some(a), Some(b)) => a.covers(b) || b.covers(a),
                (a, b) => a == b,
            }
    };
    let ingresses = vec![Ingress::public(ObjectId::unscoped(Kind::PublicIngress, "default"), Vec::new())];
    let mut routes: Vec<Arc<Route>> = Vec::new();
    for at in 0..rng.random_range(1..8) {
        let rules = some(rng, 4, |rng| {
            let mut matches = some(rng, 2, random_match);
            let taken =
                || routes.iter().flat_map(|route| &route.rules).flat_map(|rule| rule.hello_matches().iter());
            matches.retain(|new| !taken().any(|old| clash(old, new)));
            matches
        });
        let route = RouteBuilder::new(ObjectId::unscoped(Kind::TlsRoute, &at.to_string()), &ingresses, 0);
        let route = rules
            .into_iter()
            .fold(route, |route, matches| route.tls(matches.into(), Vec::new(), &ActionSpec::default()));
        routes.push(route.finish());
    }
    Routing { ingresses, routes, ..Routing::default() }
}

fn naive(routing: &Routing, hello: &Hello, client: IpAddr) -> Result<Choice, Miss> {
    let name = hello.name.as_ref().map(Hostname::as_str);
    let name_rank = |pattern: &NamePattern| match pattern {
        NamePattern::Exact(exact) => (name == Some(exact.as_str())).then_some(1000),
        NamePattern::NoSni => name.is_none().then_some(1000),
        NamePattern::Below(parent) => {
            name?.ends_with(&format!(".{parent}")).then_some(1 + parent.as_str().len())
        }
        NamePattern::Regex(regex) => regex.is_match(name?).then_some(1),
        NamePattern::Any => Some(0),
    };
    let is_for_client = |condition: &Match| condition.clients.as_ref().is_none_or(|all| all.contains(client));
    let rank = |condition: &Match| {
        let offered = condition.alpn.is_empty() || condition.alpn.iter().any(|id| hello.alpn.offers(id));
        Some((
            condition
                .names
                .iter()
                .filter_map(name_rank)
                .max()
                .filter(|_| offered && is_for_client(condition))?,
            usize::from(!condition.alpn.is_empty()) + usize::from(condition.clients.is_some()),
        ))
    };
    let matches = |route: &Arc<Route>| {
        route.rules.iter().flat_map(|rule| rule.hello_matches().to_vec()).collect::<Vec<_>>()
    };
    let ranked = routing.routes.iter().enumerate();
    let best = ranked
        .filter_map(|(at, route)| Some((matches(route).iter().filter_map(rank).max()?, Reverse(at))))
        .max();
    let Some((_, Reverse(route))) = best else {
        let named = routing
            .routes
            .iter()
            .flat_map(matches)
            .filter(|m| m.names.iter().any(|name| name_rank(name).is_some()));
        let misses = named.map(|m| if is_for_client(&m) { Miss::Alpn } else { Miss::Client });
        return Err(misses.max().unwrap_or(Miss::Name));
    };
    let rule = routing.routes[route]
        .rules
        .iter()
        .position(|rule| rule.hello_matches().iter().any(|m| rank(m).is_some()));
    Ok(Choice { route, rule: rule.unwrap() })
}

#[test]
fn the_index_agrees_with_a_naive_reading() {
    let mut later_rules = 0;
    let mut alpn_misses = 0;
    let mut client_misses = 0;
    for seed in 0..1000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let routing = random_model(rng);
        let index = Index::build(&routing).remove(0);
        for _ in 0..30 {
            let hello = Hello {
                name: rng.random_bool(0.9).then(|| random_name(rng)),
                alpn: AlpnList::from_ids(random_ids(rng).into_iter().map(str::as_bytes)),
            };
            let client = random_client(rng);
            let choice = index.lookup(&hello, Some(client));
            assert_eq!(choice, naive(&routing, &hello, client), "seed {seed}: {hello:?} from {client}");
            client_misses += usize::from(choice == Err(Miss::Client));
            later_rules += usize::from(choice.is_ok_and(|choice| choice.rule > 0));
            alpn_misses += usize::from(choice == Err(Miss::Alpn));
        }
    }
    assert!(later_rules > 1000 && alpn_misses > 1000 && client_misses > 100, "the cases were too easy");
}
