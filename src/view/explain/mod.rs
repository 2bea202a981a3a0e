//! Says which route a hello takes, or why it takes none.

mod destinations;
mod nearest;
mod text;

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::destinations::{ExplainedDestination, add_states, obstacle};
use self::nearest::{NearMiss, nearest};
use super::objects::{ActionView, ClosedView, GuardsView};
use super::values::{set_fields, strings};
use crate::model::hostname::Hostname;
use crate::model::{
    Access, ClosedWay, Condition, Endpoints, Ingress, Kind, ListenProtocol, Routing, Rule, duration,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::{Choice, Index, Table, UnknownIngress};
use crate::upstream::DialError;

/// A hello, and where it comes from.
pub struct HelloQuery {
    /// The place of its ingress in the routing.
    pub ingress: usize,
    pub hello: Hello,
    pub client: Option<IpAddr>,
    pub is_quic: bool,
}

impl HelloQuery {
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

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub ingress: Arc<str>,
    /// The ingress's listeners for the hello's protocol.
    listen: Vec<String>,
    sni: Option<String>,
    alpn: Vec<String>,
    quic: bool,
    route: Option<Arc<str>>,
    rule: Option<usize>,
    matched: Option<String>,
    idle_timeout: Option<String>,
    destinations: Vec<ExplainedDestination>,
    nearest: Vec<NearMiss>,
    guards: GuardsByOwner,
    client: Option<IpAddr>,
    /// Why the gateway denies the hello, for its client or for its host.
    refusal: Option<String>,
    mtls: Option<Enforcement>,
    /// Why no endpoint that works would get the hello now. Only a running gateway knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    obstacle: Option<String>,
    /// `None` where the ingress takes no plain HTTP.
    http: Option<HttpAnswer>,
    /// The backend of what isn't TLS.
    non_tls: Option<Arc<str>>,
    /// Which of the rule, its plain HTTP and the ingress's `nonTls` are written and not served.
    closed: Vec<ClosedView>,
}

/// Each set of guards has the fields that are set, with long lists cut.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct GuardsByOwner {
    ingress: Map<String, Value>,
    rule: Map<String, Value>,
    non_tls: Map<String, Value>,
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
enum HttpAnswer {
    NotFound,
    Redirect,
    Pass { route: Arc<str>, rule: usize, port: u16 },
}

const INGRESS_REFUSES: &str = "the ingress doesn't allow this address";
const RULE_REFUSES: &str = "the rule doesn't allow this address";

impl Explanation {
    /// From the configuration alone. `index` is that of the query's ingress.
    pub fn new(routing: &Routing, endpoints: &Endpoints, index: &Index, query: &HelloQuery) -> Self {
        let hello = &query.hello;
        let ingress = &routing.ingresses[query.ingress];
        let choice = index.lookup(hello).ok();
        let protocol = if query.is_quic { ListenProtocol::Quic } else { ListenProtocol::Tls };
        let is_its_own = |way: &&ClosedWay| {
            let is_chosen = |choice: Choice| {
                way.route == routing.routes[choice.route].id && way.rule == rule_at(routing, choice).number
            };
            way.ingress == query.ingress
                && (way.condition == Condition::OtherProtocol || choice.is_some_and(is_chosen))
        };
        let is_refused = query.client.is_some_and(|client| !ingress.guards.admits(client));
        let mut explanation = Self {
            ingress: ingress.label.clone(),
            listen: strings(ingress.addresses(protocol)),
            sni: hello.name.as_ref().map(Hostname::to_string),
            alpn: hello.alpn.ids().map(|id| String::from_utf8_lossy(id).into()).collect(),
            quic: query.is_quic,
            client: query.client,
            refusal: is_refused.then(|| INGRESS_REFUSES.to_owned()),
            closed: routing.closed.iter().filter(is_its_own).map(ClosedView::new).collect(),
            ..Self::default()
        };
        explanation.guards.ingress = set_fields(&GuardsView::new(&ingress.guards));
        match choice {
            Some(choice) => explanation.add_rule(routing, endpoints, choice, hello),
            None => {
                explanation.nearest = nearest(routing, query.ingress, hello);
                explanation.refusal = explanation.refusal.or_else(|| fenced_off(ingress, hello));
            }
        }
        if query.is_quic {
            explanation.judge_quic(ingress);
            return explanation;
        }
        explanation.http =
            ingress.takes(ListenProtocol::Http).then(|| http(routing, index, hello.name.as_ref()));
        if let Some(choice) = index.other_protocol {
            let action = ActionView::new(&rule_at(routing, choice).action, None, endpoints);
            explanation.non_tls = action.destinations.first().map(|to| to.deployment_config.clone());
            explanation.guards.non_tls = set_fields(&action.guards);
        }
        explanation
    }

    /// With what the gateway knows of the endpoints now.
    pub fn live(table: &Table, endpoints: &Endpoints, query: &HelloQuery) -> Self {
        let mut explanation = Self::new(&table.routing, endpoints, &table.indexes[query.ingress], query);
        if let Ok(routed) = table.route(query.ingress, &query.hello) {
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
        self.refusal.as_deref().or(miss).or(self.obstacle.as_deref())
    }

    fn add_rule(&mut self, routing: &Routing, endpoints: &Endpoints, choice: Choice, hello: &Hello) {
        let route = &routing.routes[choice.route];
        let rule = rule_at(routing, choice);
        let action = ActionView::new(&rule.action, None, endpoints);
        let destinations = action.destinations.into_iter().zip(rule.action.destinations());
        self.route = Some(route.label.clone());
        self.rule = Some(rule.number);
        self.matched = holding_match(rule, hello);
        self.idle_timeout = Some(action.idle_timeout);
        self.destinations =
            destinations.map(|(view, to)| ExplainedDestination::new(view, to, endpoints)).collect();
        self.guards.rule = set_fields(&action.guards);
        if self.client.is_some_and(|client| !action.guards.address_filter().admits(client)) {
            self.refuse(RULE_REFUSES);
        } else if action.refuse {
            self.refuse("the rule refuses every client");
        }
        if let Some(policy) = hello.name.as_ref().and_then(|host| routing.enforcement(host, &route.id)) {
            self.mtls = Some(Enforcement { domain: policy.domain.to_string(), denied: false });
            if !matches!(policy.access, Access::Enforced { .. }) {
                self.deny_host("mTLS is enforced, and the host's Domain has no workload to check");
            }
        }
    }

    fn judge_quic(&mut self, ingress: &Ingress) {
        self.idle_timeout = self.rule.map(|_| duration::format(ingress.quic_idle_timeout));
        if !ingress.takes(ListenProtocol::Quic) {
            self.refusal = Some("the ingress doesn't have `quic: true`".to_owned());
        } else if self.mtls.is_some() {
            self.deny_host("mTLS is enforced, which needs TCP");
        } else if self.route.is_some() && self.destinations.iter().all(|to| !to.flags.quic) {
            self.refuse("no destination has `quic: true`, so the client falls back to TCP");
        }
    }

    /// The first reason stands, since the gateway would meet that one first.
    fn refuse(&mut self, why: &str) {
        self.refusal.get_or_insert_with(|| why.to_owned());
    }

    fn deny_host(&mut self, why: &str) {
        self.refuse(why);
        if let Some(mtls) = &mut self.mtls {
            mtls.denied = true;
        }
        for destination in &mut self.destinations {
            destination.view.share = 0.0;
        }
    }
}

fn rule_at(routing: &Routing, choice: Choice) -> &Rule {
    &routing.routes[choice.route].rules[choice.rule]
}

/// Why no wildcard may take a hello that has missed.
fn fenced_off(ingress: &Ingress, hello: &Hello) -> Option<String> {
    let fences = ingress.fences.iter().filter(|fence| fence.matches(hello.name.as_ref()));
    let why = match fences.max_by_key(|fence| fence.with_wider().count()) {
        Some(fence) if ingress.id.kind() == Kind::GatewayPort => {
            format!("a Gateway's listener or a skipped file has {fence}, so no wider route may take it")
        }
        Some(fence) => format!("a file that has {fence} is skipped for its errors"),
        None if ingress.exact_names_only => {
            "a skipped file's names can't be read, so only exact names are served".into()
        }
        None => return None,
    };
    Some(format!("the name is closed: {why}"))
}

fn http(routing: &Routing, index: &Index, host: Option<&Hostname>) -> HttpAnswer {
    let Some(choice) = index.lookup_http(routing, host) else { return HttpAnswer::NotFound };
    let route = &routing.routes[choice.route];
    let rule = rule_at(routing, choice);
    let is_enforced = host.is_some_and(|host| routing.enforcement(host, &route.id).is_some());
    match rule.action.destinations().first().and_then(|to| to.http_port).filter(|_| !is_enforced) {
        Some(port) => HttpAnswer::Pass { route: route.label.clone(), rule: rule.number, port },
        None => HttpAnswer::Redirect,
    }
}

/// Finds an ingress by its full name, else by its own name. With no name: the sole one, else `default`.
pub fn choose_ingress(routing: &Routing, name: Option<&str>) -> Result<usize, UnknownIngress> {
    if name.is_none() && routing.ingresses.len() == 1 {
        return Ok(0);
    }
    let wanted = name.unwrap_or("default");
    let find = |name_of: fn(&Ingress) -> &str| -> Vec<_> {
        (0..routing.ingresses.len()).filter(|at| name_of(&routing.ingresses[*at]) == wanted).collect()
    };
    let by_own_name = find(|each| each.id.name().rsplit('/').next().unwrap_or_default());
    match (&find(|each| &each.label)[..], &by_own_name[..]) {
        (&[at], _) | (&[], &[at]) => Ok(at),
        _ => Err(UnknownIngress {
            wanted: wanted.to_owned(),
            known: routing.ingresses.iter().map(|each| each.label.clone()).collect(),
        }),
    }
}

fn holding_match(rule: &Rule, hello: &Hello) -> Option<String> {
    let is_offered = |ids: &[Arc<str>]| ids.is_empty() || ids.iter().any(|id| hello.alpn.offers(id));
    rule.hello_matches().iter().filter(|condition| is_offered(&condition.alpn)).find_map(|condition| {
        let pattern = condition.names.iter().find(|pattern| pattern.matches(hello.name.as_ref()))?;
        Some(condition.describe(pattern))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hostname::NamePattern;
    use crate::model::{ActionSpec, ActionTarget, Match, ObjectId, RouteBuilder};

    /// Files can't come to this, since their side doors are errors. A cluster's are closed.
    #[test]
    fn a_rule_that_refuses_is_not_served() {
        let id = ObjectId::unscoped(Kind::GatewayRoute, "shop");
        let ingresses = vec![Ingress::public(id.clone(), Vec::new())];
        let matches = Match::of_names(vec![NamePattern::Any]);
        let mut route =
            RouteBuilder::new(id, &ingresses, 0).tls(matches, Vec::new(), &ActionSpec::default()).finish();
        route.rules[0].action.target = ActionTarget::Refuse;
        let routing = Routing { ingresses, routes: vec![route], ..Routing::default() };

        let query = HelloQuery::new(0, None, "", None);
        let explanation =
            Explanation::new(&routing, &Endpoints::default(), &Index::build(&routing)[0], &query);
        assert_eq!(explanation.why_not(), Some("the rule refuses every client"));
        assert!(explanation.to_string().contains("of the rule: allow nobody"));
    }
}
