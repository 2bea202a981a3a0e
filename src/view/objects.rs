//! The view of each kind of object. A field of the model is one line here.
//!
//! Each table takes its model apart without `..`, so that a new field can't be left out of a diff unnoticed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;

use super::values::{Spelt, sorted, spelt, word};
use crate::model::{
    Access, Action, ActionTarget, Backend, Claim, ClosedWay, Condition, Destination, Domain, Endpoints,
    Guards, HealthCheck, HostPort, Hostname, Ingress, ListenAddr, ListenProtocol, Match, NamePattern,
    Networks, Role, Route, Routing, Rule, Target, duration,
};
use crate::upstream::{Allowlist, Endpoint, EndpointState, Failure, Pool};

const UNRESOLVED: &str = "unresolved";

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
            id, label, listeners: _, hello_timeout, after_silence, idle_timeout, on_no_match, guards, proxy_peers,
            postgres, quic_idle_timeout, fences, exact_names_only,
        } => &Ingress,
        closed => Vec<ClosedView>,
    ) {
        name: Arc<str> = label.clone(),
        kind: String = id.kind().to_string(),
        listen: Vec<Spelt<ListenAddr>> = ingress.addresses(ListenProtocol::Tls).map(Spelt).collect(),
        http_listen: Vec<Spelt<ListenAddr>> = ingress.addresses(ListenProtocol::Http).map(Spelt).collect(),
        quic_listen: Vec<Spelt<ListenAddr>> = ingress.addresses(ListenProtocol::Quic).map(Spelt).collect(),
        hello_timeout: String = duration::format(*hello_timeout),
        after_silence: Option<String> = after_silence.map(duration::format),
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
        max_rate_per_client: Option<u32> = *max_rate_per_client,
    }
}

view! {
    /// A way in that is written and isn't served.
    ClosedView(ClosedWay { route, ingress: _, rule, condition, why } => &ClosedWay) {
        route: Arc<str> = route.full_name().clone(),
        rule: usize = *rule,
        protocol: String = match condition {
            Condition::Hello(_) => "tls",
            Condition::Request(_) => "http",
            Condition::OtherProtocol => "tcp",
        }.to_owned(),
        hosts: Vec<NamePattern> = match condition {
            Condition::Hello(all) | Condition::Request(all) => sorted(all.iter().flat_map(|each| &each.names)),
            Condition::OtherProtocol => Vec::new(),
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
        non_tls: bool = route.rules[at].condition == Condition::OtherProtocol,
        matches: Vec<MatchView> = route.rules[at].hello_matches().iter().map(MatchView::new).collect(),
        action: ActionView = ActionView::of_rule(route, at, endpoints),
    }
}

view! {
    MatchView(Match { names, alpn } => &Match) {
        names: Vec<NamePattern> = names.clone(),
        alpn: Vec<Arc<str>> = alpn.clone(),
    }
}

view! {
    ActionView(
        action @ Action { target, idle_timeout, guards: _, section } => &Action,
        http => Option<&Action>,
        endpoints => &Endpoints,
    ) {
        refuse: bool = *target == ActionTarget::Refuse,
        destinations: Vec<DestinationView> = {
            let shares = shares(action.destinations(), endpoints);
            action.destinations().iter().zip(shares).map(|(to, share)| DestinationView::new(to, share)).collect()
        },
        idle_timeout: String = duration::format(*idle_timeout),
        http_port: Option<u16> = http.and_then(|http| http.destinations().first()?.http_port),
        /// Narrowed by the `allow` and `deny` of the Gateway's listener. A rule that refuses allows nobody.
        #[serde(flatten)]
        guards: GuardsView = action.effective_guards().as_deref().map(GuardsView::new).unwrap_or_default(),
        /// The guards of the Gateway's listener.
        listener: Option<Box<GuardsView>> = section.as_ref().map(|section| GuardsView::new(&section.guards).into()),
    }
}

view! {
    DestinationView(Destination { backend, port, http_port: _, weight, role } => &Destination, share => f64) {
        deployment_config: Arc<str> = backend.label.clone(),
        port: Option<u16> = *port,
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
            transparent: _, quic: _, checks_host: _, checks_client: _,
        } => &Backend,
        endpoints => &Endpoints,
    ) {
        name: Arc<str> = label.clone(),
        endpoints: Vec<String> = endpoints.of(id).iter().map(as_written).collect(),
        drain: Vec<String> = drain.iter().map(as_written).collect(),
        /// For endpoints without a port.
        default_port: u16 = *default_port,
        connect_timeout: String = duration::format(*connect_timeout),
        balance: String = word(balance),
        proxy_protocol: Option<String> = proxy_protocol.as_ref().map(word),
        health_check: Option<Box<HealthCheckView>> = health_check.as_ref().map(HealthCheckView::new).map(Box::new),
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
    HealthCheckView(
        HealthCheck {
            protocol, port, path, server_name, interval, timeout, healthy_threshold, unhealthy_threshold,
            proxy_protocol, last_resort,
        } => &HealthCheck,
    ) {
        protocol: String = word(protocol),
        port: Option<u16> = *port,
        path: Box<str> = path.clone(),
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
        routes => &[Route],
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

view! {
    /// Only a running gateway has this view.
    EndpointView(
        backend => &Arc<str>,
        address => String,
        state => &str,
        connections => u32,
        failure => Option<Failure>,
        latest => Option<Failure>,
    ) {
        deployment_config: Arc<str> = backend.clone(),
        address: String = address,
        state: String = state.to_owned(),
        /// It counts as healthy, but has no check and was never dialled.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        untried: bool = false,
        /// It is unhealthy, and still gets clients when no other is left.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        last_resort: bool = false,
        active_connections: u32 = connections,
        /// What is wrong with the endpoint now.
        error: Option<String> = failure.as_ref().map(|failure| failure.error.clone()),
        error_at: Option<Timestamp> = failure.map(|failure| failure.at),
        /// The latest error, which stays once the endpoint has recovered.
        last_error: Option<String> = latest.as_ref().map(|failure| failure.error.clone()),
        last_error_at: Option<Timestamp> = latest.map(|failure| failure.at),
    }
}

impl IngressView {
    pub fn all(routing: &Routing) -> impl Iterator<Item = Self> {
        let closed = |at| routing.closed.iter().filter(move |way| way.ingress == at).map(ClosedView::new);
        routing.ingresses.iter().zip(0..).map(move |(ingress, at)| Self::new(ingress, closed(at).collect()))
    }
}

impl RuleView {
    /// Each name that it lists, with the ALPN ids of its match. `None` is what isn't TLS.
    pub fn traffic(&self) -> impl Iterator<Item = (Option<&NamePattern>, &[Arc<str>])> {
        let named =
            self.matches.iter().flat_map(|each| each.names.iter().map(|name| (Some(name), &each.alpn[..])));
        named.chain(self.non_tls.then_some((None, &[][..])))
    }
}

impl ActionView {
    pub fn of_rule(route: &Route, at: usize, endpoints: &Endpoints) -> Self {
        Self::new(&route.rules[at].action, route.http_rule(at).map(|at| &route.rules[at].action), endpoints)
    }
}

impl GuardsView {
    /// The `allow` and the `deny`, without the limits.
    pub fn address_filter(&self) -> Guards {
        Guards { allow: self.allow.as_deref().map(networks), deny: networks(&self.deny), ..Guards::default() }
    }
}

impl DestinationView {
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
    (0..rules.len()).filter(|at| !matches!(rules[*at].condition, Condition::Request(_)))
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

impl EndpointView {
    /// The pool's addresses and then its unresolved names, each with whether `allowlist` admits it.
    pub fn of_pool(pool: &Pool, allowlist: Option<&Allowlist>) -> Vec<(Self, bool)> {
        let members = pool.members.load();
        let resolved = members.list.iter().map(|member| {
            let state = member.state();
            let view = Self {
                untried: member.is_untried(),
                last_resort: state == EndpointState::Unhealthy && member.readiness().is_some(),
                ..Self::of_address(&member.endpoint, state.as_str(), member.failure())
            };
            (view, allowlist.is_none_or(|allowlist| allowlist.admits(&member.endpoint.addr)))
        });
        let unresolved = members.unresolved.iter().map(|name| {
            let backend = &pool.spec.backend.label;
            let failure = name.failure();
            let mut view =
                Self::new(backend, name.target.to_string(), UNRESOLVED, 0, failure.clone(), failure);
            view.error.get_or_insert_with(|| "the first lookup is under way".to_owned());
            (view, allowlist.is_none())
        });
        resolved.chain(unresolved).collect()
    }

    pub fn of_address(endpoint: &Endpoint, state: &str, failure: Option<Failure>) -> Self {
        let latest = failure.clone().or_else(|| endpoint.last_failure());
        let address = endpoint.addr.to_string();
        Self::new(&endpoint.backend.name, address, state, endpoint.connections(), failure, latest)
    }

    pub fn is(&self, state: EndpointState) -> bool {
        self.state == state.as_str()
    }

    /// The state as people are shown it.
    pub fn shown_state(&self) -> &str {
        if self.untried { "untried" } else { &self.state }
    }

    /// Whether it would be dialled, if only as a last resort.
    pub fn is_in_service(&self) -> bool {
        !self.is(EndpointState::Draining)
            && self.state != UNRESOLVED
            && (!self.is(EndpointState::Unhealthy) || self.last_resort)
    }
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
