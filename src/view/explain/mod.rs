//! Says which route a hello takes, or why it takes none.

mod live;
mod nearest;
mod text;

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::nearest::{NearMiss, nearest};
use super::endpoints::EndpointView;
use super::objects::{
    ActionView, BackendFlags, ClosedView, DestinationView, GuardsView, HttpView, LookupView, draining,
    listed_names, view,
};
use super::values::{abridged, set_fields, strings};
use crate::model::{
    Access, ActionTarget, AskedName, ClientClasses, ClosedWay, Condition, Destination, Endpoints, Hostname,
    Ingress, Kind, ListenProtocol, Role, Routing, Rule, Shown, duration,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::{Choice, Client, Index};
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
    /// The backend of the first entry of `nonTls`.
    non_tls: Option<Arc<str>>,
    non_tls_entries: Vec<NonTlsEntry>,
    /// The ingress forwards, so the rule takes every connection, whatever its first bytes.
    forward: bool,
    /// The ingress has no TLS listener, so the rule counts only for plain HTTP.
    #[serde(default)]
    http_only: bool,
    /// Where the hello goes from other clients, by `client` conditions.
    other_clients: Vec<String>,
    /// Which of the rule, its plain HTTP and the ingress's `nonTls` are written and not served.
    closed: Vec<ClosedView>,
}

view! {
    ExplainedDestination(view => DestinationView, to => &Destination, endpoints => &Endpoints, asked => &AskedName<'_>) {
        #[serde(flatten)]
        view: DestinationView = view,
        #[serde(flatten)]
        flags: BackendFlags = BackendFlags::new(&to.backend),
        endpoints: Vec<String> = strings(to.targets(&endpoints.of(&to.backend.id))),
        /// For a backend by name, what the name comes to.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        dials: Vec<String> = strings(to.targets_for(&endpoints.of(&to.backend.id), asked).unwrap_or_default()),
        #[serde(flatten)]
        lookups: LookupView = LookupView::new(&to.backend),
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
struct NonTlsEntry {
    matches: String,
    /// It has none if it refuses.
    destinations: Vec<DestinationView>,
    guards: Map<String, Value>,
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
    Forbidden,
    Redirect,
    Pass {
        route: Arc<str>,
        rule: usize,
        /// Set if the requests go to the rule's own destinations.
        port: Option<u16>,
        #[serde(flatten)]
        settings: HttpView,
    },
}

const CLIENTS_SHOWN: usize = 10;
const INGRESS_REFUSES: &str = "the ingress doesn't allow this address";
const RULE_REFUSES: &str = "the rule doesn't allow this address";

impl Explanation {
    /// From the configuration alone. `index` is that of the query's ingress.
    pub fn new(routing: &Routing, endpoints: &Endpoints, index: &Index, query: &HelloQuery) -> Self {
        let hello = &query.hello;
        let ingress = &routing.ingresses[query.ingress];
        let client = query.client.map(|ip| ip.to_canonical());
        let choice = index.forward.or_else(|| index.lookup(hello, client).ok());
        let protocol = if query.is_quic { ListenProtocol::Quic } else { ListenProtocol::Tls };
        let is_its_own = |way: &&ClosedWay| {
            let is_chosen = |choice: Choice| {
                way.route == routing.routes[choice.route].id && way.rule == rule_at(routing, choice).number
            };
            way.ingress == query.ingress
                && (matches!(way.condition, Condition::OtherProtocol(_)) || choice.is_some_and(is_chosen))
        };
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
            forward: ingress.forwards,
            http_only: ingress.is_http_only(),
            other_clients: other_clients(routing, index, hello, choice),
            ..Self::default()
        };
        explanation.guards.ingress = set_fields(&GuardsView::new(&ingress.guards));
        match choice {
            Some(choice) => explanation.add_rule(routing, endpoints, index, choice, hello),
            None => {
                explanation.nearest = nearest(routing, query.ingress, hello, client);
                explanation.refusal = explanation.refusal.or_else(|| fenced_off(ingress, hello));
            }
        }
        if ingress.is_http_only() {
            explanation.refuse("the ingress serves only plain HTTP, so no hello comes to it");
        }
        if query.is_quic {
            explanation.judge_quic(ingress);
            return explanation;
        }
        let http = || http(routing, endpoints, index, hello.name.as_ref(), client);
        explanation.http = ingress.takes(ListenProtocol::Http).then(http);
        for Rule { condition, action, .. } in index.other_protocols().map(|choice| rule_at(routing, choice)) {
            let Condition::OtherProtocol(entry) = condition else { continue };
            let ActionView { destinations, guards, .. } = ActionView::new(action, None, endpoints);
            let entry = NonTlsEntry { matches: entry.to_string(), destinations, guards: set_fields(&guards) };
            explanation.non_tls_entries.push(entry);
        }
        if let Some(first) = explanation.non_tls_entries.first() {
            explanation.non_tls = first.destinations.first().map(|to| to.deployment_config.clone());
            explanation.guards.non_tls.clone_from(&first.guards);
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

    fn add_rule(
        &mut self,
        routing: &Routing,
        endpoints: &Endpoints,
        index: &Index,
        choice: Choice,
        hello: &Hello,
    ) {
        let route = &routing.routes[choice.route];
        let rule = rule_at(routing, choice);
        let action = ActionView::new(&rule.action, None, endpoints);
        let destinations = action.destinations.into_iter().zip(rule.action.destinations());
        let is_offered = |ids: &[Arc<str>]| ids.is_empty() || ids.iter().any(|id| hello.alpn.offers(id));
        let holding = listed_names(rule).find(|(each, name)| {
            is_offered(&each.alpn)
                && Client::from(self.client).meets(each.clients.as_deref())
                && name.matches(hello.name.as_ref())
        });
        let with_groups = |name| index.groups(routing, choice, name, Some(&hello.alpn), self.client);
        let asked = hello.name.as_ref().map(with_groups).unwrap_or_default();
        self.route = Some(route.label.clone());
        self.rule = Some(rule.number);
        self.matched = holding
            .map(|(each, name)| each.describe(name))
            .or(self.forward.then(|| "every connection".to_owned()));
        self.idle_timeout = Some(action.idle_timeout);
        self.destinations =
            destinations.map(|(view, to)| ExplainedDestination::new(view, to, endpoints, &asked)).collect();
        self.guards.rule = set_fields(&action.guards);
        if action.refuse {
            self.refuse("the rule refuses every client");
        } else if self.client.is_some_and(|client| !action.guards.address_filter().admits(client)) {
            self.refuse(RULE_REFUSES);
        }
        let in_use = || rule.action.destinations().iter().filter(|to| to.role != Role::Drained);
        let faults: Option<Vec<_>> =
            in_use().map(|to| to.targets_for(&endpoints.of(&to.backend.id), &asked).err()).collect();
        if let Some([fault, ..]) = faults.as_deref() {
            self.refuse(fault.reason());
        }
        let host = hello.name.as_ref().filter(|_| !self.forward);
        if let Some(policy) = host.and_then(|host| routing.enforcement(host, &route.id)) {
            self.mtls = Some(Enforcement { domain: policy.domain.to_string(), denied: false });
            if !matches!(policy.access, Access::Enforced { .. }) {
                self.deny_host("mTLS is enforced, and the host's Domain has no workload to check");
            } else if rule.action.dials_by_name() && in_use().all(|to| to.backend.by_name.is_some()) {
                self.deny_host(DialError::ENFORCED.reason());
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

/// A line for each other rule that takes the hello from some client.
fn other_clients(routing: &Routing, index: &Index, hello: &Hello, own: Option<Choice>) -> Vec<String> {
    let classes = ClientClasses::default().of(index.for_name(hello.name.as_ref()).client_conditions());
    let mut seen = vec![own];
    let mut lines = Vec::new();
    for class in classes.iter().filter(|_| classes.len() > 1) {
        let choice = index.lookup(hello, class.example).ok();
        if !seen.contains(&choice) {
            seen.push(choice);
            let who = class
                .example
                .map_or("those that no `client` names".to_owned(), |ip| format!("those such as {ip}"));
            let rule = |choice: Choice| {
                format!("rule {} of {}", rule_at(routing, choice).number, routing.routes[choice.route].label)
            };
            lines.push(format!("{who} get {}", choice.map_or("no route".to_owned(), rule)));
        }
    }
    abridged(lines.into_iter(), CLIENTS_SHOWN)
}

fn http(
    routing: &Routing,
    endpoints: &Endpoints,
    index: &Index,
    host: Option<&Hostname>,
    client: Option<IpAddr>,
) -> HttpAnswer {
    let Some(choice) = index.lookup_http(routing, host, client) else { return HttpAnswer::NotFound };
    let route = &routing.routes[choice.route];
    let rule = rule_at(routing, choice);
    let is_enforced = host.is_some_and(|host| routing.enforcement(host, &route.id).is_some());
    match rule.condition {
        Condition::Request(..) if !is_enforced => {
            let ActionView { http_port: port, http, .. } =
                ActionView::of_rule(route, choice.rule - 1, endpoints);
            let settings = http.map(|http| *http).unwrap_or_default();
            HttpAnswer::Pass { route: route.label.clone(), rule: rule.number, port, settings }
        }
        _ if rule.action.target == ActionTarget::Refuse => HttpAnswer::Forbidden,
        _ => HttpAnswer::Redirect,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no one ingress is named `{}`; there are: {}", Shown(.wanted), Shown(&.known.join(", ")))]
pub struct UnknownIngress {
    wanted: String,
    known: Vec<String>,
}

/// Finds an ingress by its full name, else by its own name. With no name: the sole one for routes, else `default`.
pub fn choose_ingress(routing: &Routing, name: Option<&str>) -> Result<usize, UnknownIngress> {
    if name.is_none() && routing.ingresses.len() == 1 {
        return Ok(0);
    }
    if let (None, &[at]) = (name, &Ingress::implied_among(&routing.ingresses)[..]) {
        return Ok(at);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ActionSpec, Match, NamePattern, ObjectId, RouteBuilder};

    #[test]
    fn a_rule_that_refuses_is_not_served() {
        let id = ObjectId::unscoped(Kind::GatewayRoute, "shop");
        let ingresses = vec![Ingress::public(id.clone(), Vec::new())];
        let matches = Match::of_names(vec![NamePattern::Any]);
        let refusal = ActionSpec { refuse: true, ..ActionSpec::default() };
        let route = RouteBuilder::new(id, &ingresses, 0).tls(matches, Vec::new(), &refusal).finish();
        let routing = Routing { ingresses, routes: vec![route], ..Routing::default() };

        let query = HelloQuery::new(0, None, "", false);
        let explanation =
            Explanation::new(&routing, &Endpoints::default(), &Index::build(&routing)[0], &query);
        assert_eq!(explanation.why_not(), Some("the rule refuses every client"));
        assert!(explanation.to_string().contains("of the rule: allow nobody"));
    }
}
