//! Gateways and their listeners, with what ListenerPolicies set for those.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::lowering::Lowering;
use super::policies::{Attachments, EffectivePolicy, PolicyVerdict};
use crate::manifest::ingress::IngressSpec;
use crate::model::{Condition, Declared, Guards, Kind, NamePattern, ObjectId, RouteBuilder, Scope, Section};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    GATEWAY_GROUP, GatewayClass, GatewayRoute, KubeGateway, KubeKind, KubeObject, ListenerPolicy,
    ListenerSpec, ObjectKey, StatusFault, TcpRoute, TlsRoute, object_key, oldest_first,
};

/// The policy fields that bear on every listener of a port, whoever owns it.
const PORT_FIELDS: [&str; 8] = [
    "acceptProxyProtocol",
    "postgres",
    "helloTimeout",
    "quic",
    "quicIdleTimeout",
    "onNoMatch",
    "httpListen",
    "nonTls",
];
/// Those of them that a TCP listener has a use for. It reads a PROXY header, and nothing else.
const TCP_PORT_FIELDS: [&str; 2] = ["acceptProxyProtocol", "helloTimeout"];
/// The reason of a listener that shares a port with a TCP listener, and of that one.
pub const PROTOCOL_CONFLICT: &str = "ProtocolConflict";

/// A GatewayClass of ours, and why it isn't accepted.
pub type ClassVerdict = (Arc<KubeObject<GatewayClass>>, Option<StatusFault>);
/// The Gateway that has each port and hostname.
type Holders = HashMap<(u16, NamePattern), ObjectKey>;

pub struct GatewayVerdict {
    pub object: Arc<KubeObject<KubeGateway>>,
    /// Why the Gateway as a whole isn't accepted.
    pub refused: Option<StatusFault>,
    pub address_fault: Option<StatusFault>,
    pub listeners: Vec<ListenerVerdict>,
}

pub struct ListenerVerdict {
    pub gateway: ObjectKey,
    pub spec: ListenerSpec,
    pub hostname: NamePattern,
    pub refused: Option<StatusFault>,
    /// The kind of route that it takes.
    pub route_kind: Option<&'static str>,
    pub names_other_kinds: bool,
    /// Its place in the model, if it is served.
    pub ingress: Option<usize>,
    pub attached_routes: usize,
    /// What its policies set for its routes.
    pub section: Option<Arc<Section>>,
    /// Why clients get nothing from it, though it has its port.
    pub unreachable: Option<StatusFault>,
    /// Why its port takes no QUIC, though a policy asks for it.
    pub quic_fault: Option<String>,
}

impl ListenerVerdict {
    pub fn is_tcp(&self) -> bool {
        self.spec.protocol == TcpRoute::PROTOCOL
    }

    pub fn admits(&self, namespace: &str, cluster: &ClusterSnapshot) -> bool {
        let allowed = &self.spec.allowed_routes.namespaces;
        let labels = || cluster.namespaces.get(&object_key("", namespace)).map(|found| &found.labels);
        match (allowed.from.as_str(), &allowed.selector) {
            ("All", _) => true,
            ("Selector", Some(selector)) => labels().is_some_and(|labels| selector.matches(labels)),
            ("Selector", None) => false,
            _ => namespace == self.gateway.0,
        }
    }

    /// Listener isolation: whether `names` are this listener's, and not a more specific one's on its port.
    pub fn owns(&self, names: &NamePattern, model: &Declared) -> bool {
        let is_fenced = |wider| self.ingress.is_some_and(|at| model.ingresses[at].fences.contains(&wider));
        !names.with_wider().take_while(|wider| *wider != self.hostname).any(is_fenced)
    }

    fn new(gateway: ObjectKey, spec: &ListenerSpec, cluster: &ClusterSnapshot) -> Self {
        let hostname = spec.hostname.as_deref().map_or(Ok(NamePattern::Any), NamePattern::parse);
        let is_tcp = spec.protocol == TcpRoute::PROTOCOL;
        let route_kind = if is_tcp { TcpRoute::KIND } else { TlsRoute::KIND };
        let refused = if is_tcp {
            let why = "plain TCP has no name, so a TCP listener can't have a hostname";
            let named = spec.hostname.is_some().then(|| ("UnsupportedValue", why.to_owned()));
            cluster.tcp_fault.map(|why| ("UnsupportedProtocol", why.to_owned())).or(named)
        } else if spec.protocol != TlsRoute::PROTOCOL {
            Some(("UnsupportedProtocol", "only the protocols TLS and TCP are supported".to_owned()))
        } else if spec.tls.mode != "Passthrough" {
            let why = "snigate never decrypts, so only the mode Passthrough is supported";
            Some(("UnsupportedValue", why.to_owned()))
        } else {
            let error = hostname.as_ref().err();
            error.map(|error| ("UnsupportedValue", format!("the hostname is not valid: {error}")))
        };
        let kinds = &spec.allowed_routes.kinds;
        let in_group = kinds.iter().filter(|kind| kind.group.as_deref().is_none_or(|it| it == GATEWAY_GROUP));
        let ours = in_group.filter(|kind| kind.kind == route_kind).count();
        Self {
            gateway,
            spec: spec.clone(),
            hostname: hostname.unwrap_or(NamePattern::Any),
            route_kind: (refused.is_none() && (kinds.is_empty() || ours > 0)).then_some(route_kind),
            names_other_kinds: kinds.len() > if refused.is_none() { ours } else { 0 },
            refused,
            ingress: None,
            attached_routes: 0,
            section: None,
            unreachable: None,
            quic_fault: None,
        }
    }

    /// Takes the listener's hostname and port for its Gateway, or says why it can't.
    fn claim(&mut self, pass: &mut Lowering<'_>, holders: &mut Holders) -> Result<(), StatusFault> {
        let port = self.spec.port;
        let is_tcp = self.is_tcp();
        if is_tcp && pass.settings.ingresses.as_ref().is_some_and(|ingresses| ingresses.port == port) {
            return Err((PROTOCOL_CONFLICT, format!("Ingresses are served at the port {port}")));
        }
        if pass.opened(port).is_some_and(|at| is_tcp || pass.model.ingresses[at].forwards)
            && let Some((namespace, name)) =
                holders.iter().filter(|((at, _), _)| *at == port).map(|(_, it)| it).min()
        {
            let why = format!(
                "the older Gateway {namespace}/{name} has the port {port}, which a TCP listener can't share"
            );
            return Err((PROTOCOL_CONFLICT, why));
        }
        let claim = (port, self.hostname.clone());
        // A Gateway may not carve names out of a wildcard that another namespace's has.
        let wider = self.hostname.with_wider().filter(|wider| *wider != NamePattern::Any);
        let foreign = wider.filter_map(|wider| holders.get(&(port, wider))).find(|it| it.0 != self.gateway.0);
        if let Some((namespace, name)) = holders.get(&claim).or(foreign) {
            let why = format!("the older Gateway {namespace}/{name} has this hostname on port {port}");
            return Err(("HostnameConflict", why));
        }
        let at = pass.ingress(port)?;
        holders.insert(claim, self.gateway.clone());
        let fence = Some(self.hostname.clone()).filter(|hostname| *hostname != NamePattern::Any);
        pass.model.ingresses[at].fences.extend(fence);
        pass.model.ingresses[at].forwards = is_tcp;
        self.ingress = Some(at);
        self.unreachable = pass.published.lacks(port);
        Ok(())
    }
}

pub fn classes(cluster: &ClusterSnapshot, settings: &ClusterSettings) -> Vec<ClassVerdict> {
    let ours = cluster.classes.values().filter(|class| {
        class.body.spec.controller_name == settings.controller
            && (settings.classes.is_empty() || settings.classes.contains(&class.name))
    });
    ours.map(|class| (class.clone(), refuse_parameters(&class.body.spec.parameters_ref))).collect()
}

/// Gives the Gateways oldest first. The older keeps a hostname and port that two ask for.
pub fn lower(pass: &mut Lowering<'_>, classes: &[ClassVerdict]) -> Vec<GatewayVerdict> {
    let objects = oldest_first(&pass.cluster.gateways);
    let mut holders = Holders::new();
    let judge = |object: &Arc<KubeObject<KubeGateway>>| {
        let spec = &object.body.spec;
        let (_, class_fault) = classes.iter().find(|(class, _)| class.name == spec.gateway_class_name)?;
        let mut types = spec.addresses.iter().map(|address| address.r#type.as_str());
        let unsupported = types.find(|kind| !["IPAddress", "Hostname"].contains(kind));
        let refused = match class_fault {
            Some(_) => Some(("InvalidParameters", "its GatewayClass is not accepted".to_owned())),
            None => refuse_parameters(&spec.infrastructure.parameters_ref).or(unsupported
                .map(|kind| ("UnsupportedAddress", format!("the address type {kind} is not supported")))),
        };
        let mut named = spec.addresses.iter().filter(|address| !address.value.is_empty());
        let foreign = named.find(|address| !pass.published.addresses.contains(address)).map(|it| &it.value);
        let address_fault =
            foreign.map(|value| ("AddressNotUsable", format!("{value} is not an address of this gateway")));
        let listeners =
            spec.listeners.iter().map(|spec| ListenerVerdict::new(object.key(), spec, pass.cluster));
        let mut listeners: Vec<_> = listeners.collect();
        refuse_indistinct(&mut listeners);
        if refused.is_none() && address_fault.is_none() {
            for listener in listeners.iter_mut().filter(|listener| listener.refused.is_none()) {
                listener.refused = listener.claim(pass, &mut holders).err();
            }
        }
        Some(GatewayVerdict { object: object.clone(), refused, address_fault, listeners })
    };
    objects.into_iter().filter_map(judge).collect()
}

/// Where a TCP listener shares its port within one Gateway, Gateway API lets none of them win.
fn refuse_indistinct(listeners: &mut [ListenerVerdict]) {
    let is_on_tcp =
        |it: &&ListenerVerdict| ["TCP", "TLS", "HTTP", "HTTPS"].contains(&it.spec.protocol.as_str());
    let is_shared =
        |port: &u16| listeners.iter().filter(is_on_tcp).filter(|it| it.spec.port == *port).count() > 1;
    let tcp = listeners.iter().filter(|it| it.is_tcp() && it.refused.is_none());
    let shared: Vec<_> = tcp.map(|it| it.spec.port).filter(is_shared).collect();
    for listener in listeners.iter_mut().filter(|it| shared.contains(&it.spec.port)) {
        let why = format!("a TCP listener can't share the port {} with another listener", listener.spec.port);
        listener.refused.get_or_insert((PROTOCOL_CONFLICT, why));
    }
}

fn refuse_parameters(reference: &Option<Value>) -> Option<StatusFault> {
    reference.is_some().then(|| ("InvalidParameters", "snigate takes no parameters".to_owned()))
}

/// The TLS listener at `port` whose hostname is closest to `host`. Its Gateway needn't be served, and it may be in
/// conflict with a TCP listener, so that a fault there takes no guard away.
pub fn closest<'a>(all: &'a [GatewayVerdict], port: u16, host: &NamePattern) -> Option<&'a ListenerVerdict> {
    let counts =
        |it: &&ListenerVerdict| !it.is_tcp() && matches!(it.refused, None | Some((PROTOCOL_CONFLICT, _)));
    let listeners = all.iter().flat_map(|gateway| &gateway.listeners).filter(counts);
    let covering: Vec<_> = host.with_wider().collect();
    let mut fitting: Vec<&ListenerVerdict> = Vec::new();
    for listener in listeners.filter(|it| it.spec.port == port && covering.contains(&it.hostname)) {
        // One that isn't served may no more carve names out of another namespace's older wildcard than one that is.
        let outranks = |older: &&ListenerVerdict| {
            older.gateway.0 != listener.gateway.0
                && older.hostname != NamePattern::Any
                && listener.hostname.with_wider().any(|wider| wider == older.hostname)
        };
        if listener.ingress.is_some() || !fitting.iter().any(outranks) {
            fitting.push(listener);
        }
    }
    let rank = |it: &&ListenerVerdict| (Reverse(it.hostname.with_wider().count()), it.ingress.is_none());
    fitting.into_iter().min_by_key(rank)
}

/// Applies ListenerPolicies: their guards to a listener's routes, and what acts before the name is known to its port.
pub fn apply(pass: &mut Lowering<'_>, gateways: &mut [GatewayVerdict]) -> Vec<PolicyVerdict<ListenerPolicy>> {
    let exists = |_: &str, key: &ObjectKey| pass.cluster.gateways.contains_key(key);
    let mut policies = Attachments::new(&pass.cluster.listener_policies, pass.settings, exists, |_| Ok(()));
    let own_namespace = &pass.settings.namespace;
    // Gateways that may set up ports go first, so that the others' values are compared with what the ports get.
    let mut gateways: Vec<_> = gateways.iter_mut().collect();
    gateways.sort_by_key(|gateway| gateway.object.namespace != *own_namespace);
    let mut decided = HashMap::<(usize, &str), Value>::new();
    let mut quic_faults = HashMap::<usize, String>::new();
    for GatewayVerdict { object, listeners, .. } in &mut gateways {
        let names: Vec<_> = object.body.spec.listeners.iter().map(|spec| spec.name.as_str()).collect();
        let has_tls = listeners.iter().any(|listener| listener.spec.protocol == TlsRoute::PROTOCOL);
        for listener in listeners {
            let mut effective = policies.effective(object, Some(&listener.spec.name), &names);
            // A listener that has lost its hostname still sets up the port, which the winner's clients come by.
            let port = pass.opened(listener.spec.port);
            let port = port.filter(|at| pass.model.ingresses[*at].forwards == listener.is_tcp());
            let mut sets_non_tls = false;
            for field in PORT_FIELDS {
                let Some(at) = port else { break };
                let Some((spec, value)) = effective.spec.as_ref().zip(effective.fields.get(field)) else {
                    continue;
                };
                let applied = match decided.get(&(at, field)) {
                    // What a policy says for the whole Gateway is meant for its TLS listeners.
                    _ if listener.is_tcp() && !TCP_PORT_FIELDS.contains(&field) => {
                        match has_tls && policies.is_inherited(&effective, field) {
                            true => Ok(()),
                            false => Err("a TCP listener reads nothing of a connection".to_owned()),
                        }
                    }
                    Some(earlier) if earlier == value => Ok(()),
                    _ if object.namespace != *own_namespace => Err(format!(
                        "Gateways share ports, so it counts only from the namespace {own_namespace}"
                    )),
                    Some(_) => {
                        if field == "nonTls" && effective.is_guard(field) {
                            close_non_tls(at, pass.model);
                        }
                        Err(format!("an earlier listener has set it for the port {}", listener.spec.port))
                    }
                    None => {
                        decided.insert((at, field), value.clone());
                        match field {
                            "nonTls" => {
                                sets_non_tls = true;
                                Ok(())
                            }
                            "quic" if spec.quic => {
                                quic_faults.extend(pass.add_quic(at).err().map(|why| (at, why)));
                                Ok(())
                            }
                            _ => set(pass, at, field, spec),
                        }
                    }
                };
                applied.unwrap_or_else(|why| policies.ignore(&mut effective, field, &why));
                // Another program's hold on the UDP port is no fault of the policy, so `--strict` closes nothing for it.
                if let Some(why) = quic_faults.get(&at).filter(|_| field == "quic") {
                    policies.note(&effective, field, why.clone());
                }
            }

            let name = format!("{}/{}", object.name, listener.spec.name);
            let id = ObjectId::new(Kind::GatewayListener, Scope::of_namespace(&object.namespace), &name);
            listener.section = match port.filter(|_| sets_non_tls) {
                Some(at) => add_non_tls(pass, at, id, &mut effective, &mut policies),
                None => section(id, &effective),
            };
            // Gateway API's reason for a listener that isn't programmed is `Invalid`, whatever the cause.
            listener.unreachable =
                effective.closed.map(|(_, why)| ("Invalid", why)).or(listener.unreachable.take());
        }
    }
    for listener in gateways.into_iter().flat_map(|gateway| &mut gateway.listeners) {
        listener.quic_fault = listener.ingress.and_then(|at| quic_faults.get(&at).cloned());
    }
    policies.finish()
}

fn section(id: ObjectId, effective: &EffectivePolicy<ListenerPolicy>) -> Option<Arc<Section>> {
    if effective.closed.is_some() {
        return Some(Section { id, guards: Guards::closed().into(), idle_timeout: None }.into());
    }
    let settings = &effective.spec.as_ref()?.settings;
    let idle_timeout = effective.fields.contains_key("idleTimeout").then_some(settings.idle_timeout);
    Some(Section { id, guards: settings.guards.clone().into(), idle_timeout }.into())
}

/// Gives the ingress at the place `at` one of the `PORT_FIELDS`, other than `nonTls` and `quic: true`.
fn set(pass: &mut Lowering<'_>, at: usize, field: &str, spec: &IngressSpec) -> Result<(), String> {
    let ingress = &mut pass.model.ingresses[at];
    match field {
        "acceptProxyProtocol" => ingress.proxy_peers = spec.settings.proxy_peers.clone(),
        "postgres" => ingress.postgres = spec.settings.postgres,
        "helloTimeout" => ingress.hello_timeout = spec.settings.hello_timeout,
        "quic" => {}
        "quicIdleTimeout" => ingress.quic_idle_timeout = spec.settings.quic_idle_timeout,
        "onNoMatch" => ingress.on_no_match = spec.settings.on_no_match,
        "httpListen" => {
            for listener in &spec.listeners {
                pass.add_http(at, listener.value.addr)?;
            }
        }
        _ => return Err("a port has no such setting".to_owned()),
    }
    Ok(())
}

/// Gives the ingress at the place `at` the entries of `nonTls`. They stand behind the listener's section, which is
/// returned, since under `--strict` a broken entry closes it.
fn add_non_tls(
    pass: &mut Lowering<'_>,
    at: usize,
    listener: ObjectId,
    effective: &mut EffectivePolicy<ListenerPolicy>,
    policies: &mut Attachments<ListenerPolicy>,
) -> Option<Arc<Section>> {
    let mut faults = Vec::new();
    let mut entries = Vec::new();
    for rule in effective.spec.iter().flat_map(|spec| &spec.rules) {
        let to = pass.backends.destinations(&rule.action.destinations, &pass.settings.namespace, &mut faults);
        entries.extend(rule.opening.clone().map(|opening| (opening, to, rule.action.spec.clone())));
    }
    for why in faults {
        policies.warn(effective, "nonTls", format!("a destination of `nonTls` refuses its clients: {why}"));
    }
    let section = section(listener, effective);
    if !entries.is_empty() {
        let model = &mut *pass.model;
        model.ingresses[at].silent_entries =
            effective.spec.iter().flat_map(|spec| spec.settings.silent_entries.clone()).collect();
        let mut route = RouteBuilder::of_ingress(&model.ingresses, at).within(section.as_ref());
        for (opening, to, action) in entries {
            route = route.other_protocol(opening, to, &action);
        }
        let route = route.finish();
        policies.record_plain_route(effective, "nonTls", route.id.clone());
        model.routes.push(route);
    }
    section
}

/// The `nonTls` that a port got first would let in the clients whom a later one keeps out.
fn close_non_tls(at: usize, model: &mut Declared) {
    let rules = model
        .routes
        .iter_mut()
        .filter(|it| it.ingress == at)
        .flat_map(|route| &mut Arc::make_mut(route).rules);
    for rule in rules.filter(|rule| matches!(rule.condition, Condition::OtherProtocol(_))) {
        rule.action.guards = Guards::closed().shared();
    }
}
