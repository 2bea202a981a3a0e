//! Builds a route from what a source says. Files, `--route`, Domains and Kubernetes all make their rules here.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::backend::Destination;
use super::guards::Guards;
use super::id::ObjectId;
use super::ingress::Ingress;
use super::opening::OtherMatch;
use super::route::{Action, ActionTarget, Condition, HttpSettings, Match, Route, Rule, Section};

/// An action as it is written, but for its destinations, which each source names in its own way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ActionSpec {
    pub guards: Option<Arc<Guards>>,
    pub idle_timeout: Option<Duration>,
    pub refuse: bool,
    /// Passes plain HTTP for the rule's names to its destinations at this port.
    pub http_port: Option<u16>,
    pub http: Option<Arc<HttpSettings>>,
}

impl ActionSpec {
    /// Most actions set nothing, and those all share one.
    pub fn shared(self) -> Arc<Self> {
        static PLAIN: LazyLock<Arc<ActionSpec>> = LazyLock::new(Arc::default);
        if self == **PLAIN { PLAIN.clone() } else { self.into() }
    }
}

pub struct RouteBuilder<'a> {
    route: Route,
    ingress: &'a Ingress,
    section: Option<&'a Arc<Section>>,
}

impl<'a> RouteBuilder<'a> {
    /// For a route on the ingress at the place `at`.
    pub fn new(id: ObjectId, ingresses: &'a [Ingress], at: usize) -> Self {
        Self { route: Route::new(id, at, SmallVec::new()), ingress: &ingresses[at], section: None }
    }

    /// For the rules that an ingress has itself. Logs and metrics call their route `INGRESS:nonTls` or `INGRESS:forward`.
    pub fn of_ingress(ingresses: &'a [Ingress], at: usize) -> Self {
        let Ingress { id, forwards, .. } = &ingresses[at];
        let name = format!("{}:{}", id.name(), if *forwards { "forward" } else { "nonTls" });
        Self::new(ObjectId::new(id.kind(), id.scope().clone(), &name), ingresses, at)
    }

    /// Puts the rules that follow behind a Gateway's listener.
    pub fn within(self, section: Option<&'a Arc<Section>>) -> Self {
        Self { section, ..self }
    }

    /// Adds a rule for hellos, and with `httpPort` one for the plain HTTP of the same names.
    pub fn tls(self, matches: Arc<[Match]>, destinations: Vec<Destination>, spec: &ActionSpec) -> Self {
        self.tls_and_http(matches, destinations, Vec::new(), spec)
    }

    /// As [`Self::tls`]. If `http` has destinations, the plain HTTP goes to those.
    pub fn tls_and_http(
        mut self,
        matches: Arc<[Match]>,
        destinations: Vec<Destination>,
        mut http: Vec<Destination>,
        spec: &ActionSpec,
    ) -> Self {
        let number = self.next_number();
        // The same servers at another port keep the health and the drain of their TLS port, as with `httpPort`.
        for to in http.iter_mut().filter(|to| to.port.is_some()) {
            if let Some(tls) = destinations.iter().find(|tls| tls.backend.id == to.backend.id) {
                to.http_port = std::mem::replace(&mut to.port, tls.port);
            }
        }
        if let Some(port) = spec.http_port {
            http =
                destinations.iter().map(|to| Destination { http_port: Some(port), ..to.clone() }).collect();
        }
        let tls_ports: Vec<_> = destinations.iter().flat_map(Destination::ports_by_name).collect();
        self.push(number, Condition::Hello(matches.clone()), destinations, spec);
        if !spec.refuse && (spec.http_port.is_some() || !http.is_empty()) {
            let mut settings = spec.http.clone().unwrap_or_default();
            if settings.paths.is_empty() && !tls_ports.is_empty() {
                Arc::make_mut(&mut settings).tls_ports = tls_ports;
            }
            self.push(number, Condition::Request(matches, settings), http, spec);
        }
        self
    }

    /// Adds a rule for what isn't TLS.
    pub fn other_protocol(
        mut self,
        opening: Arc<OtherMatch>,
        destinations: Vec<Destination>,
        spec: &ActionSpec,
    ) -> Self {
        self.push(self.next_number(), Condition::OtherProtocol(opening), destinations, spec);
        self
    }

    /// Adds the one rule of an ingress that forwards.
    pub fn forward(mut self, destinations: Vec<Destination>, spec: &ActionSpec) -> Self {
        self.push(self.next_number(), Condition::Always, destinations, spec);
        self
    }

    pub fn described(mut self, description: Option<Arc<str>>) -> Self {
        self.route.description = description;
        self
    }

    pub fn finish(mut self) -> Arc<Route> {
        self.route.rules.shrink_to_fit();
        self.route.into()
    }

    fn next_number(&self) -> usize {
        self.route.rules.last().map_or(0, |rule| rule.number + 1)
    }

    fn push(
        &mut self,
        number: usize,
        condition: Condition,
        destinations: Vec<Destination>,
        spec: &ActionSpec,
    ) {
        let mut destinations = SmallVec::from_vec(destinations);
        destinations.shrink_to_fit();
        let of_section = self.section.and_then(|section| section.idle_timeout);
        let action = Action {
            target: if spec.refuse { ActionTarget::Refuse } else { ActionTarget::Destinations(destinations) },
            idle_timeout: spec.idle_timeout.or(of_section).unwrap_or(self.ingress.idle_timeout),
            guards: spec.guards.clone(),
            section: self.section.cloned(),
        };
        self.route.rules.push(Rule { number, condition, action });
    }
}
