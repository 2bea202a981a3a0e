//! Gateways and their listeners, with what ListenerPolicies set for those.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::lowering::Lowering;
use super::policies::{Attachments, EffectivePolicy, PolicyVerdict};
use crate::manifest::action::DestinationSpec;
use crate::manifest::ingress::IngressSpec;
use crate::manifest::non_tls::OwnRule;
use crate::manifest::policy::PolicyPart;
use crate::model::{
    Condition, Declared, Destination, Guards, Kind, NamePattern, ObjectId, RouteBuilder, Scope, Section,
};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    GATEWAY_GROUP, GatewayClass, KubeGateway, KubeObject, ListenerPolicy, ListenerSpec, ObjectKey,
    StatusFault, object_key, oldest_first,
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
    pub takes_tls_routes: bool,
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

    fn new(gateway: ObjectKey, spec: &ListenerSpec) -> Self {
        let hostname = spec.hostname.as_deref().map_or(Ok(NamePattern::Any), NamePattern::parse);
        let refused = if spec.protocol != "TLS" {
            Some(("UnsupportedProtocol", "only the protocol TLS is supported".to_owned()))
        } else if spec.tls.mode != "Passthrough" {
            let why = "snigate never decrypts, so only the mode Passthrough is supported";
            Some(("UnsupportedValue", why.to_owned()))
        } else {
            let error = hostname.as_ref().err();
            error.map(|error| ("UnsupportedValue", format!("the hostname is not valid: {error}")))
        };
        let kinds = &spec.allowed_routes.kinds;
        let in_group = kinds.iter().filter(|kind| kind.group.as_deref().is_none_or(|it| it == GATEWAY_GROUP));
        let ours = in_group.filter(|kind| kind.kind == "TLSRoute").count();
        Self {
            gateway,
            spec: spec.clone(),
            hostname: hostname.unwrap_or(NamePattern::Any),
            takes_tls_routes: refused.is_none() && (kinds.is_empty() || ours > 0),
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
        let listeners = spec.listeners.iter().map(|spec| ListenerVerdict::new(object.key(), spec));
        let mut listeners: Vec<_> = listeners.collect();
        if refused.is_none() && address_fault.is_none() {
            for listener in listeners.iter_mut().filter(|listener| listener.refused.is_none()) {
                listener.refused = listener.claim(pass, &mut holders).err();
            }
        }
        Some(GatewayVerdict { object: object.clone(), refused, address_fault, listeners })
    };
    objects.into_iter().filter_map(judge).collect()
}

fn refuse_parameters(reference: &Option<Value>) -> Option<StatusFault> {
    reference.is_some().then(|| ("InvalidParameters", "snigate takes no parameters".to_owned()))
}

/// The listener at `port` whose hostname is closest to `host`. Its Gateway needn't be served, so that a fault there
/// takes no guard away.
pub fn closest<'a>(all: &'a [GatewayVerdict], port: u16, host: &NamePattern) -> Option<&'a ListenerVerdict> {
    host.with_wider().find_map(|wider| {
        let listeners = all.iter().flat_map(|gateway| &gateway.listeners);
        let fitting =
            listeners.filter(|it| it.spec.port == port && it.refused.is_none() && it.hostname == wider);
        fitting.min_by_key(|listener| listener.ingress.is_none())
    })
}

/// Applies ListenerPolicies: their guards to a listener's routes, and what acts before the name is known to its port.
pub fn apply(pass: &mut Lowering<'_>, gateways: &mut [GatewayVerdict]) -> Vec<PolicyVerdict<ListenerPolicy>> {
    let mut policies = Attachments::new(&pass.cluster.listener_policies, pass.settings, |_| Ok(()));
    let own_namespace = &pass.settings.namespace;
    // Gateways that may set up ports go first, so that the others' values are compared with what the ports get.
    let mut gateways: Vec<_> = gateways.iter_mut().collect();
    gateways.sort_by_key(|gateway| gateway.object.namespace != *own_namespace);
    let mut decided = HashMap::<(usize, &str), Value>::new();
    let mut quic_faults = HashMap::<usize, String>::new();
    for GatewayVerdict { object, listeners, .. } in &mut gateways {
        let names: Vec<_> = object.body.spec.listeners.iter().map(|spec| spec.name.as_str()).collect();
        for listener in listeners {
            let mut effective = policies.effective(object, Some(&listener.spec.name), &names);
            let mut non_tls = None;
            for field in PORT_FIELDS {
                // A listener that has lost its hostname still sets up the port, which the winner's clients come by.
                let Some(&Ok(at)) = pass.ports.get(&listener.spec.port) else { break };
                let Some((spec, value)) = effective.spec.as_ref().zip(effective.fields.get(field)) else {
                    continue;
                };
                let applied = match decided.get(&(at, field)) {
                    Some(earlier) if earlier == value => Ok(()),
                    _ if object.namespace != *own_namespace => Err(format!(
                        "Gateways share ports, so it counts only from the namespace {own_namespace}"
                    )),
                    Some(_) => {
                        if field == "nonTls" && IngressSpec::is_guard(field, value) {
                            close_non_tls(at, pass.model);
                        }
                        Err(format!("an earlier listener has set it for the port {}", listener.spec.port))
                    }
                    None => {
                        decided.insert((at, field), value.clone());
                        match field {
                            "nonTls" => {
                                let entry = |rule: &OwnRule| {
                                    let all = rule
                                        .action
                                        .destinations
                                        .iter()
                                        .map(|to| non_tls_destination(pass, to));
                                    Ok((
                                        rule.opening.clone(),
                                        all.collect::<Result<Vec<_>, String>>()?,
                                        rule.action.spec.clone(),
                                    ))
                                };
                                let entries: Result<Vec<_>, String> = spec.rules.iter().map(entry).collect();
                                entries.map(|entries| non_tls = Some((at, entries)))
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
            listener.section = section(id, &effective);
            if let Some((at, entries)) = non_tls.filter(|(_, entries)| !entries.is_empty()) {
                let model = &mut *pass.model;
                let route = RouteBuilder::of_ingress(&model.ingresses, at).within(listener.section.as_ref());
                let entries =
                    entries.into_iter().filter_map(|(opening, to, action)| Some((opening?, to, action)));
                let route = entries
                    .fold(route, |route, (opening, to, action)| route.other_protocol(opening, to, &action));
                let route = route.finish();
                policies.record_plain_route(&effective, "nonTls", route.id.clone());
                model.routes.push(route);
                model.ingresses[at].after_silence =
                    effective.spec.and_then(|spec| spec.settings.after_silence);
            }
            // Gateway API's reason for a listener that isn't programmed is `Invalid`, whatever the cause.
            listener.unreachable =
                effective.closed.map(|(_, why)| ("Invalid", why)).or(listener.unreachable.take());
        }
    }
    for listener in gateways.into_iter().flat_map(|gateway| &mut gateway.listeners) {
        listener.quic_fault = listener.ingress.and_then(|at| quic_faults.get(&at).cloned());
    }
    policies.finish(&pass.cluster.gateways)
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

/// Here `deploymentConfig` is a Service of the policy's namespace, and `port` one of that Service's.
fn non_tls_destination(pass: &mut Lowering<'_>, to: &DestinationSpec) -> Result<Destination, String> {
    let wanted = to.port.as_ref().map(|port| port.value);
    let backend = pass.backends.service(&pass.settings.namespace, &to.deployment.value, |ports| {
        ports.into_iter().find(|port| wanted.is_none() || port.port == wanted)
    });
    Ok(Destination { role: to.role, ..Destination::new(backend.map_err(|(_, why)| why)?, None, to.weight) })
}

/// The `nonTls` that a port got first would let in the clients whom a later one keeps out.
fn close_non_tls(at: usize, model: &mut Declared) {
    let rules = model.routes.iter_mut().filter(|it| it.ingress == at).flat_map(|route| &mut route.rules);
    for rule in rules.filter(|rule| matches!(rule.condition, Condition::OtherProtocol(_))) {
        rule.action.guards = Guards::closed().shared();
    }
}
