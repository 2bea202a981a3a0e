//! The view of each kind of object. A field of the model is one line here.
//!
//! Each table takes its model apart without `..`, so that a new field can't be left out of a diff unnoticed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;

use super::values::{Spelt, sorted, spelt, strings, word};
use crate::model::{
    Access, Action, ActionTarget, Backend, Claim, ClosedWay, Condition, Destination, DnsSettings, Domain,
    Endpoints, Guards, HealthCheck, HostPort, Hostname, HttpSettings, Ingress, ListenAddr, ListenProtocol,
    Match, NamePattern, Networks, OtherMatch, Rate, Role, Route, Routing, Rule, Signature, Target, duration,
};

/// Makes a struct and its `new` from one table, which has the arguments, and each field's type and value.
macro_rules! view {
    (
        $(#[$doc:meta])* $name:ident($($argument:pat => $argument_type:ty),* $(,)?)
        { $($(#[$attribute:meta])* $field:ident: $type:ty = $value:expr,)* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub struct $name {
            $($(#[$attribute])* pub $field: $type,)*
        }

        impl $name {
            pub fn new($($argument: $argument_type),*) -> Self {
                Self { $($field: $value,)* }
            }
        }
    };
}
pub(crate) use view;

view! {
    IngressView(
        ingress @ Ingress {
            id, label, listeners: _, forwards, hello_timeout, silent_entries, idle_timeout, on_no_match, guards, proxy_peers,
            postgres, quic_idle_timeout, fences, exact_names_only,
        } => &Ingress,
        closed => Vec<ClosedView>,
    ) {
        name: Arc<str> = label.clone(),
        kind: String = id.kind().to_string(),
        listen: Vec<Spelt<ListenAddr>> = ingress.addresses(ListenProtocol::Tls).map(Spelt).collect(),
        http_listen: Vec<Spelt<ListenAddr>> = ingress.addresses(ListenProtocol::Http).map(Spelt).collect(),
        quic_listen: Vec<Spelt<ListenAddr>> = ingress.addresses(ListenProtocol::Quic).map(Spelt).collect(),
        forward: bool = *forwards,
        hello_timeout: String = duration::format(*hello_timeout),
        /// The least that any client waits.
        after_silence: Option<String> =
            silent_entries.iter().filter_map(|entry| entry.after_silence).min().map(duration::format),
        #[serde(default)]
        after_silence_by_client: Vec<String> = silences_by_client(silent_entries),
        idle_timeout: String = duration::format(*idle_timeout),
        on_no_match: String = word(on_no_match),
        #[serde(flatten)]
        guards: GuardsView = GuardsView::new(guards),
        accept_proxy_protocol: Vec<Spelt<IpNet>> = spelt(proxy_peers.as_slice()),
        postgres: bool = *postgres,
        quic: bool = ingress.takes(ListenProtocol::Quic),
        quic_idle_timeout: Option<String> =
            ingress.takes(ListenProtocol::Quic).then(|| duration::format(*quic_idle_timeout)),
        fences: Vec<NamePattern> = sorted(fences),
        exact_names_only: bool = *exact_names_only,
        closed: Vec<ClosedView> = closed,
    }
}

view! {
    #[derive(Default)]
    GuardsView(Guards { allow, deny, max_connections, max_connections_per_client, max_rate_per_client } => &Guards) {
        allow: Option<Vec<Spelt<IpNet>>> = allow.as_ref().map(Networks::as_slice).map(spelt),
        deny: Vec<Spelt<IpNet>> = spelt(deny.as_slice()),
        max_connections: Option<usize> = *max_connections,
        max_connections_per_client: Option<usize> = *max_connections_per_client,
        max_rate_per_client: Option<Rate> = *max_rate_per_client,
    }
}

view! {
    /// A way in that is written and isn't served.
    ClosedView(ClosedWay { route, ingress: _, rule, condition, why } => &ClosedWay) {
        route: Arc<str> = route.full_name().clone(),
        rule: usize = *rule,
        protocol: String = match condition {
            Condition::Hello(_) => "tls",
            Condition::Request(..) => "http",
            Condition::OtherProtocol(_) | Condition::Always => "tcp",
        }.to_owned(),
        hosts: Vec<NamePattern> = match condition {
            Condition::Hello(all) | Condition::Request(all, _) => sorted(all.iter().flat_map(|each| &each.names)),
            Condition::OtherProtocol(_) | Condition::Always => Vec::new(),
        },
        why: String = why.cause.clone(),
    }
}

view! {
    RouteView(
        route @ Route { id: _, label, ingress, rules, description: _ } => &Route,
        routing => &Routing,
        endpoints => &Endpoints,
    ) {
        name: Arc<str> = label.clone(),
        ingress: Arc<str> = routing.ingresses[*ingress].label.clone(),
        rules: Vec<RuleView> = written(rules).map(|at| RuleView::new(route, at, endpoints)).collect(),
    }
}

view! {
    /// The rule at the place `at`, as it is written: together with its plain HTTP.
    RuleView(route => &Route, at => usize, endpoints => &Endpoints) {
        number: usize = route.rules[at].number,
        non_tls: Option<Arc<OtherMatch>> = route.rules[at].entry().cloned(),
        forward: bool = route.rules[at].condition == Condition::Always,
        matches: Vec<MatchView> = route.rules[at].hello_matches().iter().map(MatchView::new).collect(),
        action: ActionView = ActionView::of_rule(route, at, endpoints),
    }
}

view! {
    MatchView(Match { names, alpn, clients } => &Match) {
        names: Vec<NamePattern> = names.to_vec(),
        alpn: Vec<Arc<str>> = alpn.to_vec(),
        client: Option<Arc<Networks>> = clients.clone(),
    }
}

view! {
    ActionView(
        action @ Action { target, idle_timeout, guards: _, section } => &Action,
        http => Option<&Rule>,
        endpoints => &Endpoints,
    ) {
        refuse: bool = *target == ActionTarget::Refuse,
        destinations: Vec<DestinationView> = DestinationView::all(action, endpoints),
        idle_timeout: String = duration::format(*idle_timeout),
        /// Set if plain HTTP goes to the same destinations, all at this port.
        http_port: Option<u16> = http.and_then(|http| http_port(action, &http.action)),
        /// What `httpPort` doesn't say of its plain HTTP.
        http: Option<Box<HttpView>> = http.and_then(|http| HttpView::of(action, http, endpoints)).map(Box::new),
        /// Narrowed by the `allow` and `deny` of the Gateway's listener. A rule that refuses allows nobody.
        #[serde(flatten)]
        guards: GuardsView = action.effective_guards().as_deref().map(GuardsView::new).unwrap_or_default(),
        /// The guards of the Gateway's listener.
        listener: Option<Box<GuardsView>> = section.as_ref().map(|section| GuardsView::new(&section.guards).into()),
    }
}

view! {
    #[derive(Default)]
    HttpView(destinations => Vec<DestinationView>, HttpSettings { paths, proxy_protocol, tls_ports: _ } => &HttpSettings) {
        /// Each has the port that its requests go to, unless that is its endpoints' own.
        destinations: Vec<DestinationView> = destinations,
        paths: Vec<Box<str>> = paths.clone(),
        proxy_protocol: Option<String> = proxy_protocol.map(|version| version.as_ref().map_or("none".into(), word)),
    }
}

view! {
    DestinationView(Destination { backend, port, http_port, weight, role } => &Destination, share => f64) {
        deployment_config: Arc<str> = backend.label.clone(),
        port: Option<u16> = http_port.or(*port),
        weight: u32 = *weight,
        /// From 0 to 1, while every endpoint works. It has few enough digits to read back from JSON unchanged.
        share: f64 = (share * 1e9).round() / 1e9,
        drain: bool = *role == Role::Drained,
        standby: bool = *role == Role::Standby,
    }
}

view! {
    BackendView(
        backend @ Backend {
            id, label, default_port, connect_timeout, balance, proxy_protocol, health_check, retry_hello, drain,
            transparent: _, quic: _, checks_host: _, checks_client: _, dns: _, by_name,
        } => &Backend,
        endpoints => &Endpoints,
    ) {
        name: Arc<str> = label.clone(),
        endpoints: Vec<String> = endpoints.of(id).iter().map(as_written).collect(),
        drain: Vec<String> = drain.iter().map(as_written).collect(),
        /// For endpoints without a port.
        default_port: u16 = *default_port,
        /// The ports that a group may give.
        ports: Vec<u16> = by_name.as_ref().map(|by_name| by_name.ports.clone()).unwrap_or_default(),
        #[serde(flatten)]
        lookups: LookupView = LookupView::new(backend),
        connect_timeout: String = duration::format(*connect_timeout),
        balance: String = word(balance),
        proxy_protocol: Option<String> = proxy_protocol.as_ref().map(word),
        health_check: Option<Box<HealthCheckView>> = health_check.as_deref().map(HealthCheckView::new).map(Box::new),
        retry_hello: bool = *retry_hello,
        #[serde(flatten)]
        flags: BackendFlags = BackendFlags::new(backend),
    }
}

view! {
    /// The settings of a backend that `explain` and `/status` show with each destination.
    #[derive(Default)]
    BackendFlags(backend => &Backend) {
        transparent: bool = backend.transparent,
        quic: bool = backend.quic,
        checks_host: bool = backend.checks_host,
        checks_client: bool = backend.checks_client,
    }
}

view! {
    /// How a backend's names are looked up, and where they may lead.
    #[derive(Default)]
    LookupView(Backend { dns: DnsSettings { family, nameservers }, by_name, .. } => &Backend) {
        reach: Option<Vec<String>> = by_name.as_ref().map(|by_name| strings(&by_name.reach.0)),
        family: Option<String> = family.as_ref().map(word),
        nameservers: Vec<String> = strings(nameservers),
    }
}

view! {
    HealthCheckView(
        HealthCheck {
            protocol, port, path, expect, server_name, interval, timeout, healthy_threshold, unhealthy_threshold,
            proxy_protocol, last_resort,
        } => &HealthCheck,
    ) {
        protocol: String = word(protocol),
        port: Option<u16> = *port,
        path: Box<str> = path.clone(),
        expect: Option<Box<str>> = expect.clone(),
        server_name: Option<Hostname> = server_name.clone(),
        interval: String = duration::format(*interval),
        timeout: String = duration::format(*timeout),
        healthy_threshold: u32 = *healthy_threshold,
        unhealthy_threshold: u32 = *unhealthy_threshold,
        proxy_protocol: bool = *proxy_protocol,
        last_resort: bool = *last_resort,
    }
}

view! {
    DomainView(
        (Domain { name, host, strategy, renew_before, mtls }, claim) => &(Domain, Claim),
        access => Option<&Access>,
        routes => &[Arc<Route>],
    ) {
        name: Arc<str> = name.to_string().into(),
        host: Hostname = host.clone(),
        tls_strategy: String = word(strategy),
        renew_before: Option<String> = renew_before.map(duration::format),
        mtls: bool = *mtls,
        /// `None` unless the Domain is mapped.
        tls_enabled: Option<bool> = if let Claim::Mapped { tls_enabled } = claim { Some(*tls_enabled) } else { None },
        /// Why the Domain isn't mapped.
        obstacle: Option<String> = match claim {
            Claim::Mapped { .. } => None,
            Claim::Waiting { why, .. } | Claim::Refused { why, .. } => Some(why.cause.clone()),
        },
        /// No route may serve the host.
        closes_host: bool = access == Some(&Access::Closed),
        /// The routes that may not serve the host.
        closes_routes: BTreeSet<Arc<str>> = match access {
            Some(Access::ClosedOn(closed)) => {
                routes.iter().filter(|route| closed.contains(&route.id)).map(|route| route.label.clone()).collect()
            }
            _ => BTreeSet::new(),
        },
    }
}

impl IngressView {
    pub fn all(routing: &Routing) -> impl Iterator<Item = Self> {
        let closed = |at| routing.closed.iter().filter(move |way| way.ingress == at).map(ClosedView::new);
        routing.ingresses.iter().zip(0..).map(move |(ingress, at)| Self::new(ingress, closed(at).collect()))
    }
}

/// The connections that a match, an entry of `nonTls` or a `forward` stands for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Traffic<'a> {
    Name(&'a NamePattern),
    Other(&'a Signature),
    Silence,
    Forwarded,
}

impl<'a> Traffic<'a> {
    pub fn name(self) -> Option<&'a NamePattern> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

impl fmt::Display for Traffic<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Other(Signature::Rest) => f.write_str("(not TLS)"),
            Self::Other(signature) => write!(f, "({signature})"),
            Self::Silence => f.write_str("(silence)"),
            Self::Forwarded => f.write_str("(plain TCP)"),
        }
    }
}

impl RuleView {
    /// Its `client`, if it is an entry of `nonTls`.
    pub fn entry_clients(&self) -> Option<&Networks> {
        self.non_tls.as_ref()?.clients.as_deref()
    }

    /// All that it lists, each name with its match. Silence counts among all the rest, if the same entry takes both.
    pub fn traffic(&self) -> impl Iterator<Item = (Traffic<'_>, Option<&MatchView>)> {
        let named = self
            .matches
            .iter()
            .flat_map(|each| each.names.iter().map(move |name| (Traffic::Name(name), Some(each))));
        let entry = self.non_tls.as_deref();
        let silent =
            entry.filter(|entry| entry.after_silence.is_some() && entry.signature != Signature::Rest);
        let others = [
            entry.map(|entry| Traffic::Other(&entry.signature)),
            silent.map(|_| Traffic::Silence),
            self.forward.then_some(Traffic::Forwarded),
        ];
        named.chain(others.into_iter().flatten().map(|traffic| (traffic, None)))
    }
}

impl ActionView {
    pub fn of_rule(route: &Route, at: usize, endpoints: &Endpoints) -> Self {
        Self::new(&route.rules[at].action, route.http_rule(at).map(|at| &route.rules[at]), endpoints)
    }
}

impl HttpView {
    /// `None` if the rule for plain HTTP is no more than an `httpPort` beside the action for `tls`.
    fn of(tls: &Action, Rule { condition, action, .. }: &Rule, endpoints: &Endpoints) -> Option<Self> {
        let Condition::Request(_, settings) = condition else { return None };
        let own = http_port(tls, action).is_none().then(|| DestinationView::all(action, endpoints));
        Some(Self::new(own.unwrap_or_default(), settings)).filter(|view| *view != Self::default())
    }
}

/// Each `afterSilence` with its clients, unless all clients wait alike.
fn silences_by_client(entries: &[Arc<OtherMatch>]) -> Vec<String> {
    if entries.iter().all(|entry| entry.clients.is_none()) {
        return Vec::new();
    }
    let in_words = |entry: &Arc<OtherMatch>| {
        let who = entry.clients.as_ref().map_or("any client".to_owned(), ToString::to_string);
        Some(format!("{} from {who}", duration::format(entry.after_silence?)))
    };
    entries.iter().filter_map(in_words).collect()
}

fn http_port(tls: &Action, http: &Action) -> Option<u16> {
    let port = http.destinations().first()?.http_port;
    let at_port = tls.destinations().iter().map(|to| Destination { http_port: port, ..to.clone() });
    port.filter(|_| at_port.eq(http.destinations().iter().cloned()))
}

impl GuardsView {
    /// The `allow` and the `deny`, without the limits.
    pub fn address_filter(&self) -> Guards {
        Guards { allow: self.allow.as_deref().map(networks), deny: networks(&self.deny), ..Guards::default() }
    }
}

impl DestinationView {
    pub fn all(action: &Action, endpoints: &Endpoints) -> Vec<Self> {
        let shares = shares(action.destinations(), endpoints);
        action.destinations().iter().zip(shares).map(|(to, share)| Self::new(to, share)).collect()
    }

    pub fn label(&self) -> String {
        let name = &self.deployment_config;
        self.port.map_or_else(|| name.to_string(), |port| format!("{name}:{port}"))
    }
}

impl DomainView {
    pub fn all<'a>(domains: impl IntoIterator<Item = &'a (Domain, Claim)>, routing: &Routing) -> Vec<Self> {
        let access: BTreeMap<_, _> =
            routing.hosts.iter().map(|policy| (&policy.domain, &policy.access)).collect();
        let view =
            |each: &(Domain, Claim)| Self::new(each, access.get(&each.0.name).copied(), &routing.routes);
        domains.into_iter().map(view).collect()
    }
}

/// The places of the rules that stand for written ones. A rule for plain HTTP is a part of the rule before it.
pub fn written(rules: &[Rule]) -> impl Iterator<Item = usize> {
    (0..rules.len()).filter(|at| !matches!(rules[*at].condition, Condition::Request(..)))
}

/// Each name that the rule lists for hellos, with its match.
pub fn listed_names(rule: &Rule) -> impl Iterator<Item = (&Match, &NamePattern)> {
    rule.hello_matches().iter().flat_map(|each| each.names.iter().map(move |name| (each, name)))
}

pub fn networks(networks: &[Spelt<IpNet>]) -> Networks {
    Networks::new(networks.iter().map(|network| network.0).collect())
}

fn as_written(HostPort { host, port }: &HostPort) -> String {
    port.map_or_else(|| host.to_string(), |port| Target { host: host.clone(), port }.to_string())
}

/// The share of each destination, from 0 to 1, while every endpoint works.
fn shares(destinations: &[Destination], endpoints: &Endpoints) -> Vec<f64> {
    let rank = |destination: &Destination| {
        let written = endpoints.of(&destination.backend.id);
        let takes_some = destination.role != Role::Drained
            && (written.is_empty() || with_drain(destination, &written).any(|(_, is_drained)| !is_drained));
        (destination.weight, takes_some.then_some(destination.role == Role::Standby))
    };
    among_first(&destinations.iter().map(rank).collect::<Vec<_>>())
}

/// Takes each destination's weight and rank. Those of the lowest rank share by weight, and the others get nothing.
pub fn among_first<Rank: Ord + Copy>(ranked: &[(u32, Option<Rank>)]) -> Vec<f64> {
    let first = ranked.iter().filter_map(|(_, rank)| *rank).min();
    let is_first = |rank: Option<Rank>| rank.is_some() && rank == first;
    let weights = ranked.iter().map(|&(weight, rank)| if is_first(rank) { weight.into() } else { 0.0 });
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total.max(1.0)).collect()
}

/// The endpoints that `drain` names as they are written.
pub fn draining(destination: &Destination, endpoints: &Endpoints) -> Vec<Target> {
    let written = endpoints.of(&destination.backend.id);
    with_drain(destination, &written)
        .filter(|(_, is_drained)| *is_drained)
        .map(|(target, _)| target)
        .collect()
}

/// Where the destination dials, each with whether `drain` names it as it is written.
fn with_drain(destination: &Destination, written: &[HostPort]) -> impl Iterator<Item = (Target, bool)> {
    written.iter().zip(destination.targets(written)).map(|(endpoint, target)| {
        let is_drained = destination.backend.drains(endpoint, None, target.port);
        (target, is_drained)
    })
}
