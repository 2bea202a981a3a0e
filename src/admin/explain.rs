//! `/explain` and `/host`: what becomes of a hello, and of a host's clients, by the table being served.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::query::{Query, QueryResult, Rejection, json};
use crate::controller::Gateway;
use crate::model::{ClientClass, ClientClasses, ClientSet, Hostname, Ingress};
use crate::route::{Choice, Table};
use crate::telemetry::{Outcome, Record};
use crate::view::{Explanation, HelloQuery, choose_ingress};

/// An answer, and the configuration that it is from.
#[derive(Serialize, Deserialize)]
pub struct Live<T> {
    #[serde(flatten)]
    pub answer: T,
    pub generation: u64,
    /// The files are not what is served.
    pub stale: bool,
}

fn live(gateway: &Gateway, answer: impl Serialize) -> QueryResult {
    let config = gateway.config.get();
    json(&Live { answer, generation: config.generation, stale: !config.errors.is_empty() })
}

pub fn hello(gateway: &Gateway, query: &Query) -> QueryResult {
    let table = gateway.dataplane.table();
    let ingress = choose_ingress(&table.routing, query.text("ingress")).map_err(Rejection::bad)?;
    let name = query.text("host").map(hostname).transpose()?;
    let alpn = query.text("alpn").unwrap_or_default();
    let client = query.text("client").map(str::parse).transpose();
    let client = client.map_err(|_| Rejection::bad("`client` is not an IP address"))?;
    let hello = HelloQuery { client, ..HelloQuery::new(ingress, name, alpn, query.switch("quic")?) };
    live(gateway, Explanation::live(&table, &gateway.upstreams.endpoints(), &hello))
}

pub fn host(gateway: &Gateway, query: &Query) -> QueryResult {
    let host = hostname(query.text("name").unwrap_or_default())?;
    let table = gateway.dataplane.table();
    let endpoints = gateway.upstreams.endpoints();
    let routes: Vec<_> =
        hellos(&table, &host).iter().map(|hello| Explanation::live(&table, &endpoints, hello)).collect();
    let mut domains = gateway.domains.reports();
    domains.retain(|domain| domain.host == host);
    let mut failures = gateway.dataplane.refused();
    // An ingress refuses a client before it has read the name.
    failures.retain(|Record { sni, outcome, ingress, route, .. }| match sni {
        Some(name) => *name == host,
        None => {
            matches!(outcome, Some(Outcome::Denied | Outcome::OverLimit | Outcome::BadProxyHeader))
                && route.is_none()
                && routes.iter().any(|route| route.ingress == *ingress)
        }
    });
    let served = routes.iter().any(Explanation::is_served);
    let report =
        json!({"host": host, "served": served, "routes": routes, "domains": domains, "failures": failures});
    live(gateway, report)
}

fn hostname(text: &str) -> QueryResult<Hostname> {
    Hostname::parse(text).map_err(|error| Rejection::bad(format!("that is not a host name: {error}")))
}

/// A hello for each way that the host can take, on each ingress that has it. If none has, one that misses.
fn hellos(table: &Table, host: &Hostname) -> Vec<HelloQuery> {
    let ask = |ingress, alpn: &str| HelloQuery::new(ingress, Some(host.clone()), alpn, false);
    let mut hellos = Vec::new();
    for (ingress, index) in table.indexes.iter().enumerate() {
        let candidates = index.for_name(Some(host));
        let ids = candidates.alpn_ids();
        let classes = ClientClasses::default().of(candidates.client_conditions());
        let offers = classes.iter().flat_map(|class| {
            let ids = [""].into_iter().chain(ids.iter().map(|id| &**id));
            ids.map(move |id| (class, HelloQuery { client: class.example, ..ask(ingress, id) }))
        });
        let mut ways = Vec::new();
        for (class, query) in offers {
            let choice = index.lookup(&query.hello, query.client).ok();
            if ways.iter().all(|(seen, _)| *seen != choice) {
                let admitted =
                    choice.filter(|_| query.client.is_some()).and_then(|it| admitted(table, it, class));
                ways.push((choice, HelloQuery { client: admitted.or(query.client), ..query }));
            }
        }
        if ways.iter().any(|(choice, _)| choice.is_some()) {
            hellos.extend(ways.into_iter().map(|(_, query)| query));
        }
    }
    if hellos.is_empty() {
        let implied = Ingress::implied_among(&table.routing.ingresses);
        let chosen = choose_ingress(&table.routing, None).ok().filter(|at| implied.contains(at));
        let ingress = chosen.or(implied.first().copied());
        hellos.extend(ingress.map(|ingress| ask(ingress, "")));
    }
    hellos
}

/// A client of the class whom the rule's guards and its ingress's let in.
fn admitted(table: &Table, Choice { route, rule }: Choice, class: &ClientClass) -> Option<IpAddr> {
    let route = &table.routing.routes[route];
    let own = route.rules[rule].action.effective_guards();
    let guards = own.as_deref().into_iter().chain([&table.routing.ingresses[route.ingress].guards]);
    ClientSet::admitted_by(guards).intersection(&class.clients).first()
}
