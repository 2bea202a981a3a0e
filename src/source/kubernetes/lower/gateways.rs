//! Gateways and their listeners.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::fault::StatusFault;
use super::lowering::Lowering;
use super::policies::oldest_first;
use crate::model::hostname::NamePattern;
use crate::model::{Declared, Section};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::names::{GATEWAY_GROUP, object_key};
use crate::source::kubernetes::object::{KubeObject, ObjectKey};
use crate::source::kubernetes::objects::{GatewayClass, KubeGateway, ListenerSpec};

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
    pub spec: ListenerSpec,
    pub hostname: NamePattern,
    pub refused: Option<StatusFault>,
    pub conflicted: bool,
    pub takes_tls_routes: bool,
    pub names_other_kinds: bool,
    /// Its place in the model, if it is served.
    pub ingress: Option<usize>,
    pub attached_routes: usize,
    /// What its policies set for its routes.
    pub section: Option<Arc<Section>>,
    /// Why clients get nothing from it, though it has its port.
    pub unreachable: Option<StatusFault>,
}

impl GatewayVerdict {
    pub fn admits(&self, listener: &ListenerSpec, namespace: &str, cluster: &ClusterSnapshot) -> bool {
        let allowed = &listener.allowed_routes.namespaces;
        match allowed.from.as_str() {
            "All" => true,
            "Selector" => {
                let found = cluster.namespaces.get(&object_key("", namespace));
                allowed
                    .selector
                    .as_ref()
                    .zip(found)
                    .is_some_and(|(selector, found)| selector.matches(&found.labels))
            }
            _ => namespace == self.object.namespace,
        }
    }
}

impl ListenerVerdict {
    /// Listener isolation: whether `names` are this listener's, and not a more specific one's on its port.
    pub fn owns(&self, names: &NamePattern, model: &Declared) -> bool {
        let is_fenced = |wider| self.ingress.is_some_and(|at| model.ingresses[at].fences.contains(&wider));
        !names.with_wider().take_while(|wider| *wider != self.hostname).any(is_fenced)
    }

    fn new(spec: &ListenerSpec) -> Self {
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
            spec: spec.clone(),
            hostname: hostname.unwrap_or(NamePattern::Any),
            takes_tls_routes: refused.is_none() && (kinds.is_empty() || ours > 0),
            names_other_kinds: kinds.len() > if refused.is_none() { ours } else { 0 },
            refused,
            conflicted: false,
            ingress: None,
            attached_routes: 0,
            section: None,
            unreachable: None,
        }
    }

    /// Takes the listener's hostname and port for `gateway`, or says why it can't.
    fn claim(&mut self, pass: &mut Lowering<'_>, holders: &mut Holders, gateway: ObjectKey) {
        let port = self.spec.port;
        let claim = (port, self.hostname.clone());
        // A Gateway may not carve names out of a wildcard that another namespace's has.
        let wider = self.hostname.with_wider().filter(|wider| *wider != NamePattern::Any);
        let foreign = wider.filter_map(|wider| holders.get(&(port, wider))).find(|it| it.0 != gateway.0);
        if let Some((namespace, name)) = holders.get(&claim).or(foreign) {
            let why = format!("the older Gateway {namespace}/{name} has this hostname on port {port}");
            self.refused = Some(("HostnameConflict", why));
            self.conflicted = true;
            return;
        }
        match pass.ingress(port) {
            Ok(at) => {
                holders.insert(claim, gateway);
                let fence = Some(self.hostname.clone()).filter(|hostname| *hostname != NamePattern::Any);
                pass.model.ingresses[at].fences.extend(fence);
                self.ingress = Some(at);
                self.unreachable = pass.published.lacks(port);
            }
            Err(why) => self.refused = Some(why),
        }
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
        let mut listeners: Vec<_> = spec.listeners.iter().map(ListenerVerdict::new).collect();
        if refused.is_none() && address_fault.is_none() {
            for listener in listeners.iter_mut().filter(|listener| listener.refused.is_none()) {
                listener.claim(pass, &mut holders, object.key());
            }
        }
        Some(GatewayVerdict { object: object.clone(), refused, address_fault, listeners })
    };
    objects.into_iter().filter_map(judge).collect()
}

fn refuse_parameters(reference: &Option<Value>) -> Option<StatusFault> {
    reference.is_some().then(|| ("InvalidParameters", "snigate takes no parameters".to_owned()))
}

pub fn all_listeners(of: &[GatewayVerdict]) -> impl Iterator<Item = (&GatewayVerdict, &ListenerVerdict)> {
    of.iter().flat_map(|gateway| gateway.listeners.iter().map(move |listener| (gateway, listener)))
}

/// The listener at `port` whose hostname is closest to `host`. Its Gateway needn't be served, so that a fault there
/// takes no guard away.
pub fn closest<'a>(
    gateways: &'a [GatewayVerdict],
    port: u16,
    host: &NamePattern,
) -> Option<(&'a GatewayVerdict, &'a ListenerVerdict)> {
    host.with_wider().find_map(|wider| {
        let fitting = all_listeners(gateways).filter(|(_, listener)| {
            listener.spec.port == port && listener.refused.is_none() && listener.hostname == wider
        });
        fitting.min_by_key(|(_, listener)| listener.ingress.is_none())
    })
}
