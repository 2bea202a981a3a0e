//! Gateways and their listeners.

use std::collections::HashMap;
use std::sync::Arc;

use super::addresses::PublishedAddresses;
use super::fault::StatusFault;
use super::ports::SharedPorts;
use crate::model::hostname::NamePattern;
use crate::model::{Declared, Section};
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::names::GATEWAY_GROUP;
use crate::source::kubernetes::object::{KubeObject, ObjectKey};
use crate::source::kubernetes::objects::{GatewayAddress, GatewayClass, KubeGateway, ListenerSpec};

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
        match (allowed.from.as_str(), &allowed.selector) {
            ("All", _) => true,
            ("Selector", Some(selector)) => cluster
                .namespaces
                .get(&(String::new(), namespace.to_owned()))
                .is_some_and(|found| selector.matches(&found.labels)),
            ("Selector", None) => false,
            _ => namespace == self.object.namespace,
        }
    }
}

impl ListenerVerdict {
    /// Listener isolation: whether `names` are this listener's, and not a more specific one's on its port.
    pub fn owns(&self, names: &NamePattern, model: &Declared) -> bool {
        let fences = self.ingress.map(|at| &model.ingresses[at].fences);
        names
            .with_wider()
            .take_while(|wider| *wider != self.hostname)
            .all(|wider| fences.is_none_or(|fences| !fences.contains(&wider)))
    }
}

/// Gives the Gateways oldest first. The older keeps a hostname and port that two ask for.
pub fn lower(
    cluster: &ClusterSnapshot,
    classes: &[(Arc<KubeObject<GatewayClass>>, Option<StatusFault>)],
    published: &PublishedAddresses,
    ports: &mut SharedPorts<'_>,
    model: &mut Declared,
) -> Vec<GatewayVerdict> {
    let class_of = |gateway: &KubeObject<KubeGateway>| {
        classes.iter().find(|(class, _)| class.name == gateway.body.spec.gateway_class_name)
    };
    let mut gateways: Vec<_> =
        cluster.gateways.values().filter_map(|gateway| Some((gateway, &class_of(gateway)?.1))).collect();
    gateways.sort_by_cached_key(|(gateway, _)| gateway.creation_order());
    let mut listeners = ListenerClaims { ports, published, model, holders: HashMap::new() };
    let judge = |(object, class_fault): (&Arc<KubeObject<KubeGateway>>, &Option<StatusFault>)| {
        let spec = &object.body.spec;
        let is_unsupported =
            |address: &&GatewayAddress| !["IPAddress", "Hostname"].contains(&address.r#type.as_str());
        let refused = match spec.addresses.iter().find(is_unsupported) {
            _ if class_fault.is_some() => {
                Some(("InvalidParameters", "its GatewayClass is not accepted".to_owned()))
            }
            _ if spec.infrastructure.parameters_ref.is_some() => {
                Some(("InvalidParameters", "snigate takes no parameters".to_owned()))
            }
            Some(address) => {
                Some(("UnsupportedAddress", format!("the address type {} is not supported", address.r#type)))
            }
            None => None,
        };
        let is_foreign =
            |address: &&GatewayAddress| !address.value.is_empty() && !published.addresses.contains(address);
        let address_fault = spec.addresses.iter().find(is_foreign).map(|address| {
            ("AddressNotUsable", format!("{} is not an address of this gateway", address.value))
        });
        let serve = refused.is_none() && address_fault.is_none();
        let listeners =
            spec.listeners.iter().map(|listener| listeners.judge(object, listener, serve)).collect();
        GatewayVerdict { object: object.clone(), refused, address_fault, listeners }
    };
    gateways.into_iter().map(judge).collect()
}

struct ListenerClaims<'a, 'b> {
    ports: &'a mut SharedPorts<'b>,
    published: &'a PublishedAddresses,
    model: &'a mut Declared,
    holders: HashMap<(u16, NamePattern), ObjectKey>,
}

impl ListenerClaims<'_, '_> {
    fn judge(
        &mut self,
        gateway: &KubeObject<KubeGateway>,
        spec: &ListenerSpec,
        serve: bool,
    ) -> ListenerVerdict {
        let hostname = spec.hostname.as_deref().map_or(Ok(NamePattern::Any), NamePattern::parse);
        let unsupported = match (spec.protocol.as_str(), spec.tls.mode.as_str(), &hostname) {
            ("TLS", "Passthrough", Ok(_)) => None,
            ("TLS", "Passthrough", Err(error)) => {
                Some(("UnsupportedValue", format!("the hostname is not valid: {error}")))
            }
            ("TLS", ..) => Some((
                "UnsupportedValue",
                "snigate never decrypts, so only the mode Passthrough is supported".to_owned(),
            )),
            _ => Some(("UnsupportedProtocol", "only the protocol TLS is supported".to_owned())),
        };
        let kinds = &spec.allowed_routes.kinds;
        let ours = kinds
            .iter()
            .filter(|kind| {
                kind.kind == "TLSRoute" && kind.group.as_deref().is_none_or(|group| group == GATEWAY_GROUP)
            })
            .count();
        let mut verdict = ListenerVerdict {
            spec: spec.clone(),
            hostname: hostname.unwrap_or(NamePattern::Any),
            takes_tls_routes: unsupported.is_none() && (kinds.is_empty() || ours > 0),
            names_other_kinds: kinds.len() > if unsupported.is_none() { ours } else { 0 },
            refused: unsupported,
            conflicted: false,
            ingress: None,
            attached_routes: 0,
            section: None,
            unreachable: None,
        };
        if verdict.refused.is_some() || !serve {
            return verdict;
        }
        let claim = (spec.port, verdict.hostname.clone());
        // A Gateway may not carve names out of a wildcard that another namespace's has.
        let wider = verdict.hostname.with_wider().filter(|wider| *wider != NamePattern::Any);
        let foreign = wider
            .filter_map(|wider| self.holders.get(&(spec.port, wider)))
            .find(|(namespace, _)| *namespace != gateway.namespace);
        if let Some((namespace, name)) = self.holders.get(&claim).or(foreign) {
            verdict.refused = Some((
                "HostnameConflict",
                format!("the older Gateway {namespace}/{name} has this hostname on port {}", spec.port),
            ));
            verdict.conflicted = true;
            return verdict;
        }
        match self.ports.ingress(spec.port, self.model) {
            Ok(at) => {
                self.holders.insert(claim, gateway.key());
                self.model.ingresses[at]
                    .fences
                    .extend(Some(verdict.hostname.clone()).filter(|hostname| *hostname != NamePattern::Any));
                verdict.ingress = Some(at);
                verdict.unreachable = self.published.lacks(spec.port);
            }
            Err(why) => verdict.refused = Some(why),
        }
        verdict
    }
}

pub fn all_listeners(
    gateways: &[GatewayVerdict],
) -> impl Iterator<Item = (&GatewayVerdict, &ListenerVerdict)> {
    gateways.iter().flat_map(|gateway| gateway.listeners.iter().map(move |listener| (gateway, listener)))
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
