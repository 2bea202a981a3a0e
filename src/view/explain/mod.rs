//! Says which route a hello takes, or why it takes none.

mod text;

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::objects::{
    ActionView, BackendFlags, ClosedView, DestinationView, EndpointView, GuardsView, draining, listed_names,
    view,
};
use super::outlook::Outlook;
use super::values::{set_fields, strings};
use crate::model::{
    Access, ClosedWay, Condition, Destination, Endpoints, Hostname, Ingress, Kind, ListenProtocol, Match,
    NamePattern, Routing, Rule, Shown, duration,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::{Choice, Index, Routed, Table};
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
    pub fn new(ingress: usize, name: Option<Hostname>, alpn: &str, is_quic: bool) -> Self {
        let mut ids: Vec<_> = alpn.split(',').flat_map(str::split_whitespace).collect();
        // QUIC has no hello without an ALPN id, so one that names none is taken for HTTP/3.
        ids.extend((is_quic && ids.is_empty()).then_some("h3"));
        let hello = Hello { name, alpn: AlpnList::from_ids(ids.into_iter().map(str::as_bytes)) };
        Self { ingress, hello, client: None, is_quic }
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

view! {
    ExplainedDestination(view => DestinationView, to => &Destination, endpoints => &Endpoints) {
        #[serde(flatten)]
        view: DestinationView = view,
        #[serde(flatten)]
        flags: BackendFlags = BackendFlags::new(&to.backend),
        endpoints: Vec<String> = strings(to.targets(&endpoints.of(&to.backend.id))),
        draining: Vec<String> = strings(draining(to, endpoints)),
        /// Only a running gateway knows the share now, and the states.
        #[serde(skip_serializing_if = "Option::is_none")]
        share_now: Option<f64> = None,
        #[serde(skip_serializing_if = "Option::is_none")]
        states: Option<Vec<ExplainedEndpoint>> = None,
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ExplainedEndpoint {
    /// Its `error` is the latest one, even if the endpoint has recovered.
    #[serde(flatten)]
    view: EndpointView,
    /// False if mTLS is enforced for the host, and the endpoint wasn't seen to demand a certificate.
    admitted: bool,
}

#[derive(Serialize, Deserialize)]
struct NearMiss {
    route: Arc<str>,
    rule: usize,
    reason: String,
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

const NEAREST_SHOWN: usize = 5;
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
        let client = query.client.map(|ip| ip.to_canonical());
        let is_refused = client.is_some_and(|client| !ingress.guards.admits(client));
        let mut explanation = Self {
            ingress: ingress.label.clone(),
            listen: strings(ingress.addresses(protocol)),
            sni: hello.name.as_ref().map(Hostname::to_string),
            alpn: hello.alpn.ids().map(|id| String::from_utf8_lossy(id).into()).collect(),
            quic: query.is_quic,
            client,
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
            let outlook = Outlook::new(routed.action.target.backends(), routed.allowlist.as_deref());
            add_states(&mut explanation.destinations, &routed, &outlook);
            match outlook.obstacle {
                Some(error @ DialError::NotEnforcing) => explanation.deny_host(error.reason()),
                Some(DialError::Unreachable) => explanation.obstacle = Some("no endpoint is healthy".into()),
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
        let is_offered = |ids: &[Arc<str>]| ids.is_empty() || ids.iter().any(|id| hello.alpn.offers(id));
        let holding = listed_names(rule)
            .find(|(each, name)| is_offered(&each.alpn) && name.matches(hello.name.as_ref()));
        self.route = Some(route.label.clone());
        self.rule = Some(rule.number);
        self.matched = holding.map(|(each, name)| each.describe(name));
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

#[derive(Debug, thiserror::Error)]
#[error("no one ingress is named `{}`; there are: {}", Shown(.wanted), Shown(&.known.join(", ")))]
pub struct UnknownIngress {
    wanted: String,
    known: Vec<String>,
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
    let labels = routing.ingresses.iter().map(|each| &each.label);
    match (&find(|each| &each.label)[..], &by_own_name[..]) {
        (&[at], _) | (&[], &[at]) => Ok(at),
        _ => Err(UnknownIngress { wanted: wanted.to_owned(), known: strings(labels) }),
    }
}

fn add_states(destinations: &mut [ExplainedDestination], routed: &Routed, outlook: &Outlook) {
    let explain = |(view, admitted): (EndpointView, bool)| {
        let view = EndpointView { error: view.last_error.clone(), error_at: view.last_error_at, ..view };
        ExplainedEndpoint { view, admitted }
    };
    let compiled = routed.action.target.backends().iter().zip(&outlook.shares);
    for (destination, (compiled, share)) in destinations.iter_mut().zip(compiled) {
        let states = EndpointView::of_pool(&compiled.pool, routed.allowlist.as_deref());
        destination.states = Some(states.into_iter().map(explain).collect());
        destination.share_now = Some(*share);
    }
}

/// The rules that come closest to a hello that no rule takes.
fn nearest(routing: &Routing, ingress: usize, hello: &Hello) -> Vec<NearMiss> {
    let mut misses = Vec::new();
    for route in &routing.routes {
        for rule in &route.rules {
            let names = listed_names(rule).map(|(each, name)| (distance(name, hello), each, name));
            let closest = names.min_by_key(|(distance, ..)| *distance);
            let counted = closest.filter(|(distance, ..)| route.ingress == ingress || *distance == 0);
            misses.extend(counted.map(|(distance, each, name)| (distance, route, rule.number, each, name)));
        }
    }
    misses.sort_by_key(|(distance, ..)| *distance);
    let shown = misses.into_iter().take(NEAREST_SHOWN).map(|(_, route, rule, condition, pattern)| {
        let its_ingress = Shown(&routing.ingresses[route.ingress].label);
        let reason = match route.ingress == ingress {
            true => reason(condition, pattern, hello),
            false => format!("it has this name, but is served on ingress {its_ingress}"),
        };
        NearMiss { route: route.label.clone(), rule, reason }
    });
    shown.collect()
}

/// Roughly how many letters would have to change for the pattern to cover the name.
fn distance(pattern: &NamePattern, hello: &Hello) -> usize {
    match (pattern, &hello.name) {
        _ if pattern.matches(hello.name.as_ref()) => 0,
        (NamePattern::Exact(exact), Some(name)) => strsim::levenshtein(exact.as_str(), name.as_str()),
        (NamePattern::Below(parent), Some(name)) => {
            let above = name.parents().next().unwrap_or_default();
            let as_apex = 1 + strsim::levenshtein(parent.as_str(), name.as_str());
            as_apex.min(strsim::levenshtein(parent.as_str(), above))
        }
        _ => usize::MAX,
    }
}

fn reason(condition: &Match, pattern: &NamePattern, hello: &Hello) -> String {
    match (pattern, &hello.name) {
        _ if pattern.matches(hello.name.as_ref()) => {
            let ids = condition.alpn.join(" or ");
            format!("{pattern} matches, but the client must offer ALPN {}", Shown(&ids))
        }
        (NamePattern::Below(parent), Some(name)) if parent == name => {
            format!("{pattern} covers the names below {parent}, not {parent} itself")
        }
        (NamePattern::NoSni, _) => "it takes only hellos without a name".to_owned(),
        (_, None) => format!("it wants the name {pattern}, and the hello has none"),
        (_, Some(_)) => format!("it wants the name {pattern}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ActionSpec, ActionTarget, ObjectId, RouteBuilder};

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

        let query = HelloQuery::new(0, None, "", false);
        let explanation =
            Explanation::new(&routing, &Endpoints::default(), &Index::build(&routing)[0], &query);
        assert_eq!(explanation.why_not(), Some("the rule refuses every client"));
        assert!(explanation.to_string().contains("of the rule: allow nobody"));
    }
}
