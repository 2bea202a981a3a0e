//! `/explain` and `/host`: what becomes of a hello, and of a host's clients, by the table being served.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::http::Response;
use super::query::{BadRequest, Query, json};
use crate::controller::Gateway;
use crate::model::hostname::Hostname;
use crate::route::{Explanation, Question, Table, choose_ingress};
use crate::telemetry::{Outcome, Record};

/// An answer, and the configuration that it is from.
#[derive(Serialize, Deserialize)]
pub struct Live<T> {
    #[serde(flatten)]
    pub answer: T,
    pub generation: u64,
    /// The files are not what is served.
    pub stale: bool,
}

fn live(gateway: &Gateway, answer: impl Serialize) -> Result<Response, BadRequest> {
    let config = gateway.config.get();
    json(&Live { answer, generation: config.generation, stale: !config.errors.is_empty() })
}

pub fn hello(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    let table = gateway.dataplane.table();
    let question = Question::new(
        choose_ingress(&table.routing, query.text("ingress"))?,
        query.text("host").map(Hostname::parse).transpose()?,
        query.text("alpn").unwrap_or_default(),
        query.text("client").map(str::parse::<IpAddr>).transpose()?,
    )
    .over_quic(query.switch("quic")?);
    live(gateway, Explanation::live(&table, &gateway.upstreams.endpoints(), &question))
}

pub fn host(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    let host = Hostname::parse(query.text("name").unwrap_or_default())?;
    let (table, endpoints) = (gateway.dataplane.table(), gateway.upstreams.endpoints());
    let routes: Vec<_> = questions(&table, &host)
        .iter()
        .map(|question| Explanation::live(&table, &endpoints, question))
        .collect();
    let mut domains = gateway.domains.reports();
    domains.retain(|domain| domain.host == host);
    let mut failures = gateway.dataplane.refused();
    // An ingress refuses a client before it has read the name.
    failures.retain(|Record { sni, outcome, ingress, route, .. }| match sni {
        Some(name) => *name == host,
        None => {
            matches!(outcome, Some(Outcome::Denied | Outcome::OverLimit | Outcome::BadProxyHeader))
                && route.is_none()
                && routes.iter().any(|route| route.ingress() == &**ingress)
        }
    });
    let served = routes.iter().any(Explanation::is_served);
    live(
        gateway,
        json!({"host": host, "served": served, "routes": routes, "domains": domains, "failures": failures}),
    )
}

/// A hello for each way that the host can take, on each ingress that has it. If none has, one that misses.
fn questions(table: &Table, host: &Hostname) -> Vec<Question> {
    let ask = |ingress, alpn: &str| Question::new(ingress, Some(host.clone()), alpn, None);
    let mut questions = Vec::new();
    for (ingress, index) in table.indexes.iter().enumerate() {
        let (ids, mut seen, mut ways) = (index.alpn_ids(Some(host)), Vec::new(), Vec::new());
        for question in [""].into_iter().chain(ids.iter().map(|id| &**id)).map(|id| ask(ingress, id)) {
            let choice = index.lookup(&question.hello).ok();
            if !seen.contains(&choice) {
                seen.push(choice);
                ways.push(question);
            }
        }
        if seen.iter().any(Option::is_some) {
            questions.append(&mut ways);
        }
    }
    if questions.is_empty() && !table.indexes.is_empty() {
        questions.push(ask(choose_ingress(&table.routing, None).unwrap_or(0), ""));
    }
    questions
}
