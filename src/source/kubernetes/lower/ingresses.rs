//! Ingresses with ingress-nginx's `ssl-passthrough`, served as they are written.

use std::sync::Arc;

use super::backends::{ServiceBackends, unresolved};
use super::gateways::{GatewayVerdict, closest};
use super::lowering::{Lowering, PORT_UNAVAILABLE};
use super::policies::strict_fault;
use super::routes::drain_all;
use crate::model::{
    ActionSpec, Destination, Guards, Kind, ListenProtocol, Match, NamePattern, Networks, RouteBuilder,
    near_miss, parse_network,
};
use crate::source::IngressSettings;
use crate::source::kubernetes::objects::{IngressRule, KubeIngress, KubeObject, StatusFault, oldest_first};

const PREFIX: &str = "nginx.ingress.kubernetes.io/";
const ALLOW: [&str; 2] = ["whitelist-source-range", "allowlist-source-range"];
const DENY: &str = "denylist-source-range";
const LIMIT: &str = "limit-connections";
/// An annotation whose name holds one of these keeps clients out, or may.
const RESTRICTING: [&str; 9] = [
    "auth",
    "snippet",
    "modsecurity",
    "owasp",
    "limit-rp",
    "rate-limit",
    "source-range",
    "denylist",
    "satisfy",
];
/// In ingress-nginx, these limit nothing unless they are above 0.
const RATES: [&str; 3] = ["limit-rps", "limit-rpm", "global-rate-limit"];
/// Restrictions that a boolean turns on.
const SWITCHES: [&str; 3] = ["enable-global-auth", "enable-modsecurity", "enable-owasp-core-rules"];
/// The words that Go's parser, and so ingress-nginx, takes for true and for false.
const TRUE: [&str; 6] = ["true", "True", "TRUE", "t", "T", "1"];
const FALSE: [&str; 6] = ["false", "False", "FALSE", "f", "F", "0"];
/// Passthrough makes these true, or leaves them nothing to do.
const HARMLESS: [&str; 4] = ["ssl-passthrough", "backend-protocol", "ssl-redirect", "force-ssl-redirect"];

pub struct IngressVerdict {
    pub object: Arc<KubeObject<KubeIngress>>,
    /// The hosts that it serves, each with the place of its ingress in the model.
    pub names: Vec<(usize, NamePattern)>,
    /// An Ingress has no conditions, so these become Events alone.
    pub faults: Vec<StatusFault>,
}

/// Ingresses come after the TLSRoutes, oldest first. The earlier keeps a host that two name.
pub fn lower(pass: &mut Lowering<'_>, gateways: &[GatewayVerdict]) -> Vec<IngressVerdict> {
    let Some(settings @ IngressSettings { class, port, .. }) = &pass.settings.ingresses else {
        return Vec::new();
    };
    let ingress = pass.ingress(*port);
    let port_faults = ingress.as_ref().map(|at| set_up_port(pass, *at, settings)).unwrap_or_default();
    let objects = oldest_first(&pass.cluster.ingresses);
    let judge = |object: &Arc<KubeObject<KubeIngress>>| {
        let annotated = object.annotations.get("kubernetes.io/ingress.class");
        object.body.spec.ingress_class_name.as_ref().or(annotated).filter(|named| *named == class)?;
        let mut verdict = IngressVerdict { object: object.clone(), names: Vec::new(), faults: Vec::new() };
        let passthrough = object.annotations.get(&format!("{PREFIX}ssl-passthrough"));
        match (&ingress, passthrough.map(String::as_str)) {
            (Ok(at), Some(word)) if TRUE.contains(&word) => {
                verdict.serve(pass, *at, gateways);
                verdict.faults.extend(port_faults.iter().cloned());
            }
            (Ok(_), _) => verdict.faults.push((
                "NotPassthrough",
                format!("snigate never decrypts, so it serves only Ingresses with {PREFIX}ssl-passthrough"),
            )),
            (Err(fault), _) => verdict.faults.push(fault.clone()),
        }
        Some(verdict)
    };
    objects.into_iter().filter_map(judge).collect()
}

/// Gives the Ingresses' port what the flags say and no ListenerPolicy has. Says which addresses can't be had.
fn set_up_port(pass: &mut Lowering<'_>, at: usize, settings: &IngressSettings) -> Vec<StatusFault> {
    let ingress = &mut pass.model.ingresses[at];
    if ingress.proxy_peers == Networks::default() {
        ingress.proxy_peers = settings.proxy_peers.clone();
    }
    let needs_quic = settings.quic && !ingress.takes(ListenProtocol::Quic);
    let http_listen = settings.http_listen.filter(|_| !ingress.takes(ListenProtocol::Http));
    let added = [needs_quic.then(|| pass.add_quic(at)), http_listen.map(|addr| pass.add_http(at, addr))];
    added.into_iter().filter_map(|added| Some((PORT_UNAVAILABLE, added?.err()?))).collect()
}

impl IngressVerdict {
    fn serve(&mut self, pass: &mut Lowering<'_>, at: usize, gateways: &[GatewayVerdict]) {
        let object = self.object.clone();
        let port = pass.model.ingresses[at].listeners[0].addr.port();
        let guards = self.guards().unwrap_or_else(|why| {
            self.faults.push(("Closed", format!("every client is refused: {why}")));
            Guards::closed()
        });
        let action = ActionSpec { guards: guards.shared(), ..ActionSpec::default() };
        if object.body.spec.rules.is_empty() {
            self.faults.push(("HostRefused", "it has no rule, and so no host to route by".to_owned()));
        }
        let mut hosts = Vec::new();
        for rule in &object.body.spec.rules {
            let Ok(host) = NamePattern::parse(&rule.host) else {
                self.faults.push(("HostRefused", "a rule without a host can't be routed".to_owned()));
                continue;
            };
            // A host within a listener's hostname is under that listener's rules, as a TLSRoute's would be.
            let closest = closest(gateways, port, &host);
            let owner = closest.filter(|listener| listener.hostname != NamePattern::Any);
            if let Some(owner) = owner.filter(|owner| !owner.admits(&object.namespace, pass.cluster)) {
                let (namespace, name) = &owner.gateway;
                let why = format!("{host} belongs to a listener of the Gateway {namespace}/{name}");
                self.faults.push(("HostRefused", format!("{why}, which allows no routes from here")));
                continue;
            }
            let section = closest.and_then(|listener| listener.section.as_ref());
            hosts.push((section, host, vec![self.destination(rule, &mut pass.backends)]));
        }
        let refusal = self.faults.first().filter(|_| pass.settings.strict).map(|(_, why)| strict_fault(why));
        let model = &mut *pass.model;
        for (section, host, mut destinations) in hosts {
            if refusal.is_some() {
                drain_all(&mut destinations);
            }
            let route = RouteBuilder::new(object.id(Kind::Ingress), &model.ingresses, at).within(section);
            model.routes.push(route.tls(Match::of_names(vec![host.clone()]), destinations, &action).finish());
            self.names.push((at, host));
        }
        self.faults.extend(refusal);
    }

    /// As in ingress-nginx, a host's backend is that of the path `/`, or else the default one.
    fn destination(&mut self, rule: &IngressRule, backends: &mut ServiceBackends<'_>) -> Destination {
        let KubeObject { namespace, body: KubeIngress { spec }, .. } = &*self.object;
        let root = rule.http.paths.iter().find(|path| ["/", ""].contains(&path.path.as_str()));
        if rule.http.paths.len() > usize::from(root.is_some()) {
            let why =
                format!("the paths of {} other than / are ignored, since no request is seen", rule.host);
            self.faults.push(("Ignored", why));
        }
        let written = root.map(|path| &path.backend).or(spec.default_backend.as_ref());
        let backend = match written.and_then(|to| to.service.as_ref()) {
            Some(to) => backends.service(namespace, &to.name, |ports| {
                ports.into_iter().find(|port| {
                    to.port.name.as_ref().map_or(port.port == to.port.number, |name| port.name == *name)
                })
            }),
            None => Err(("BackendNotFound", format!("{} has no Service for the path /", rule.host))),
        };
        self.faults.extend(backend.as_ref().err().cloned());
        Destination::new(backend.unwrap_or_else(|_| unresolved(namespace, &rule.host)), None, 1)
    }

    fn guards(&mut self) -> Result<Guards, String> {
        if let Some(demand) = &self.object.policy_demand {
            return Err(format!("no policy can attach to an Ingress, and {demand}"));
        }
        let mut guards = Guards::default();
        let mut ignored = Vec::new();
        for (key, value) in &self.object.annotations {
            let networks = || {
                let list: Result<_, _> = value.split(',').map(parse_network).collect();
                list.map(Networks::new).map_err(|why| format!("{key}: {why}"))
            };
            match key.strip_prefix(PREFIX) {
                Some(name) if ALLOW.contains(&name) => {
                    guards = guards.restricted_by(&Guards { allow: Some(networks()?), ..Guards::default() });
                }
                Some(DENY) => guards.deny = networks()?,
                Some(LIMIT) => {
                    let limit = value.trim().parse::<i32>();
                    let limit = limit.map_err(|_| format!("{key}: write a number, or 0 for no limit"))?;
                    guards.max_connections_per_client = (limit > 0).then_some(limit as usize);
                }
                Some(name) if is_turned_off(name, value) => {}
                Some(name) if RESTRICTING.iter().any(|word| name.contains(word)) && value != "false" => {
                    return Err(format!("{key} restricts access, and can't be honoured without decrypting"));
                }
                name => {
                    // A guard with a slip in its name or its prefix would leave the host open.
                    let last = key.rsplit('/').next().unwrap_or_default();
                    if let Some(meant) = near_miss(last, ALLOW.into_iter().chain([DENY, LIMIT])) {
                        return Err(format!("{key} isn't read; write {PREFIX}{meant}"));
                    }
                    ignored.extend(name.filter(|name| !HARMLESS.contains(name)));
                }
            }
        }
        if !ignored.is_empty() {
            self.faults
                .push(("Ignored", format!("these annotations have no effect: {}", ignored.join(", "))));
        }
        Ok(guards)
    }
}

/// Whether this is the value by which ingress-nginx goes without the restriction.
fn is_turned_off(name: &str, value: &str) -> bool {
    (RATES.contains(&name) && value.trim().parse::<i32>().is_ok_and(|rate| rate <= 0))
        || (SWITCHES.contains(&name) && FALSE.contains(&value))
}
