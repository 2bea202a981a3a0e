//! Says which route a hello takes, or why it takes none.

mod destinations;
mod text;

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::destinations::{WeightedBackend, add_states, obstacle, weighted};
use super::index::{Choice, Index};
use super::nearest::{NearMiss, nearest};
use super::table::Table;
use crate::model::duration;
use crate::model::hostname::Hostname;
use crate::model::text::Shown;
use crate::model::{Access, Endpoints, Match, ObjectId, Routing, Rule};
use crate::protocol::{AlpnList, Hello};
use crate::upstream::DialError;

/// A hello, and where it comes from.
pub struct Question {
    /// Its place in the routing.
    pub ingress: usize,
    pub hello: Hello,
    pub client: Option<IpAddr>,
    pub is_quic: bool,
}

impl Question {
    /// Commas or spaces separate the ids in `alpn`.
    pub fn new(ingress: usize, name: Option<Hostname>, alpn: &str, client: Option<IpAddr>) -> Self {
        let ids = alpn.split(',').flat_map(str::split_whitespace).map(str::as_bytes);
        let hello = Hello { name, alpn: AlpnList::from_ids(ids) };
        Self { ingress, hello, client: client.map(|ip| ip.to_canonical()), is_quic: false }
    }

    /// QUIC has no hello without an ALPN id, so one that names none is taken for HTTP/3.
    pub fn over_quic(mut self, is_quic: bool) -> Self {
        if is_quic && self.hello.alpn.ids().next().is_none() {
            self.hello.alpn = AlpnList::from_ids([&b"h3"[..]]);
        }
        Self { is_quic, ..self }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    ingress: Arc<str>,
    sni: Option<String>,
    alpn: Vec<String>,
    #[serde(default)]
    quic: bool,
    route: Option<Arc<str>>,
    rule: Option<usize>,
    matched: Option<String>,
    idle_timeout: Option<String>,
    destinations: Vec<WeightedBackend>,
    nearest: Vec<NearMiss>,
    guards: BothGuards,
    client: Option<IpAddr>,
    /// Why the gateway denies the hello, for its client or for its host.
    refusal: Option<String>,
    mtls: Option<Enforcement>,
    /// Why no endpoint that works would get the hello now. Only a running gateway knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    obstacle: Option<String>,
    /// `None` where the ingress takes no plain HTTP.
    http: Option<Http>,
    /// The backend of what isn't TLS.
    non_tls: Option<Arc<str>>,
}

/// Each as it is serialised, with long lists cut.
#[derive(Serialize, Deserialize)]
struct BothGuards {
    ingress: Value,
    rule: Value,
}

#[derive(Serialize, Deserialize)]
struct Enforcement {
    domain: String,
    /// No endpoint may have the hello.
    denied: bool,
}

/// What becomes of a plain HTTP request for the name.
#[derive(Serialize, Deserialize)]
#[serde(tag = "answer", rename_all = "camelCase")]
enum Http {
    NotFound,
    Redirect,
    Pass { route: Arc<str>, rule: usize, port: u16 },
}

const INGRESS_REFUSES: &str = "the ingress doesn't allow this address";
const RULE_REFUSES: &str = "the rule doesn't allow this address";
const HOST_IS_CLOSED: &str = "mTLS is enforced, and the host's Domain has no workload to check";

impl Explanation {
    /// From the configuration alone. `index` is that of the question's ingress.
    pub fn new(routing: &Routing, endpoints: &Endpoints, index: &Index, question: &Question) -> Self {
        let (hello, ingress) = (&question.hello, &routing.ingresses[question.ingress]);
        let rule_of = |Choice { route, rule }| &routing.routes[route].rules[rule];
        let choice = index.lookup(hello).ok();
        let (route, rule) = (choice.map(|choice| &routing.routes[choice.route].id), choice.map(rule_of));
        let rule_guards =
            rule.and_then(|rule| rule.action.effective_guards().as_deref().cloned()).unwrap_or_default();
        let refusal = question.client.and_then(|client| {
            match (ingress.guards.admits(client), rule_guards.admits(client)) {
                (false, _) => Some(INGRESS_REFUSES),
                (_, false) => Some(RULE_REFUSES),
                _ => None,
            }
        });
        let policy =
            hello.name.as_ref().zip(route).and_then(|(host, route)| routing.enforcement(host, route));
        let mut explanation = Self {
            ingress: ingress.id.label().clone(),
            sni: hello.name.as_ref().map(Hostname::to_string),
            alpn: hello.alpn.ids().map(|id| String::from_utf8_lossy(id).into()).collect(),
            quic: question.is_quic,
            route: route.map(|route| route.label().clone()),
            rule: rule.map(|rule| rule.number),
            matched: rule.and_then(|rule| holding_match(rule, hello)),
            idle_timeout: rule.map(|rule| {
                duration::format(if question.is_quic {
                    ingress.quic_idle_timeout
                } else {
                    rule.action.idle_timeout
                })
            }),
            destinations: rule.map(|rule| weighted(rule, endpoints)).unwrap_or_default(),
            nearest: if choice.is_none() { nearest(routing, question.ingress, hello) } else { Vec::new() },
            guards: BothGuards { ingress: json!(ingress.guards), rule: json!(rule_guards) },
            client: question.client,
            refusal: refusal.map(str::to_owned),
            mtls: policy.map(|policy| Enforcement { domain: policy.domain.to_string(), denied: false }),
            obstacle: None,
            http: ingress
                .takes(crate::model::ListenProtocol::Http)
                .then(|| http(routing, index, hello.name.as_ref())),
            non_tls: index
                .other_protocol
                .and_then(|choice| rule_of(choice).action.destinations().first())
                .map(|to| to.backend.id.label().clone()),
        };
        if policy.is_some_and(|policy| !matches!(policy.access, Access::Enforced { .. })) {
            explanation.deny_host(HOST_IS_CLOSED);
        }
        if question.is_quic {
            explanation.judge_quic(ingress.quic);
        }
        explanation
    }

    /// With what the gateway knows of the endpoints now.
    pub fn live(table: &Table, endpoints: &Endpoints, question: &Question) -> Self {
        let mut explanation =
            Self::new(&table.routing, endpoints, &table.indexes[question.ingress], question);
        if let Ok(routed) = table.route(question.ingress, &question.hello) {
            add_states(&mut explanation.destinations, &routed);
            match obstacle(&explanation.destinations) {
                Some(error @ DialError::NotEnforcing) => explanation.deny_host(error.reason()),
                Some(DialError::Unreachable) => {
                    explanation.obstacle = Some("no endpoint is healthy".to_owned())
                }
                other => explanation.obstacle = other.map(|error| error.to_string()),
            }
        }
        explanation
    }

    /// Whether a rule takes the hello, and nothing is known to stand in its way.
    pub fn is_served(&self) -> bool {
        self.why_not().is_none()
    }

    pub fn why_not(&self) -> Option<&str> {
        let miss = self.route.is_none().then_some("no rule matches");
        miss.or(self.refusal.as_deref()).or(self.obstacle.as_deref())
    }

    pub fn ingress(&self) -> &str {
        &self.ingress
    }

    fn judge_quic(&mut self, is_taken: bool) {
        (self.http, self.non_tls) = (None, None);
        if !is_taken {
            self.refusal = Some("the ingress doesn't have `quic: true`".to_owned());
        } else if self.mtls.is_some() {
            self.deny_host("mTLS is enforced, which needs TCP");
        } else if self.route.is_some() && self.destinations.iter().all(|to| !to.quic) {
            self.refusal.get_or_insert_with(|| {
                "no destination has `quic: true`, so the client falls back to TCP".to_owned()
            });
        }
    }

    fn deny_host(&mut self, why: &str) {
        self.refusal.get_or_insert_with(|| why.to_owned());
        if let Some(mtls) = &mut self.mtls {
            mtls.denied = true;
        }
        for destination in &mut self.destinations {
            destination.share = 0.0;
        }
    }
}

fn http(routing: &Routing, index: &Index, host: Option<&Hostname>) -> Http {
    let Some(choice) = index.lookup_http(routing, host) else { return Http::NotFound };
    let route = &routing.routes[choice.route];
    let rule = &route.rules[choice.rule];
    match rule
        .action
        .destinations()
        .first()
        .and_then(|to| to.http_port)
        .filter(|_| host.is_none_or(|host| routing.enforcement(host, &route.id).is_none()))
    {
        Some(port) => Http::Pass { route: route.id.label().clone(), rule: rule.number, port },
        None => Http::Redirect,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no one ingress is named `{}`; there are: {}", Shown(.wanted), Shown(&.known.join(", ")))]
pub struct UnknownIngress {
    wanted: String,
    known: Vec<Arc<str>>,
}

/// Finds an ingress by its full name, else by its own name. With no name: the sole one, else `default`.
pub fn choose_ingress(routing: &Routing, name: Option<&str>) -> Result<usize, UnknownIngress> {
    if name.is_none() && routing.ingresses.len() == 1 {
        return Ok(0);
    }
    let wanted = name.unwrap_or("default");
    let ids = || routing.ingresses.iter().map(|ingress| &ingress.id);
    let find = |name_of: fn(&ObjectId) -> &str| {
        ids().enumerate().filter(|(_, id)| name_of(id) == wanted).map(|(at, _)| at).collect::<Vec<_>>()
    };
    match (&find(|id| id.label())[..], &find(|id| id.name().rsplit('/').next().unwrap_or_default())[..]) {
        (&[at], _) | (&[], &[at]) => Ok(at),
        _ => Err(UnknownIngress {
            wanted: wanted.to_owned(),
            known: ids().map(ObjectId::label).cloned().collect(),
        }),
    }
}

fn alpn_holds(condition: &Match, hello: &Hello) -> bool {
    condition.alpn.is_empty() || condition.alpn.iter().any(|id| hello.alpn.offers(id))
}

fn holding_match(rule: &Rule, hello: &Hello) -> Option<String> {
    rule.hello_matches().iter().filter(|condition| alpn_holds(condition, hello)).find_map(|condition| {
        let pattern = condition.names.iter().find(|pattern| pattern.matches(hello.name.as_ref()))?;
        Some(condition.describe(pattern))
    })
}
