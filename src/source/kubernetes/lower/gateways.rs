//! Gateways and their listeners.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::fault::Fault;
use crate::dataplane::listen::BindError;
use crate::model::address::ListenAddr;
use crate::model::hostname::NamePattern;
use crate::model::{Declared, Ingress, Kind, ObjectId, OnNoMatch};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cache::{Key, Object};
use crate::source::kubernetes::cluster::Snapshot;
use crate::source::kubernetes::names::GATEWAY_GROUP;
use crate::source::kubernetes::objects::{Address, Gateway, GatewayClass, Listener};

pub struct GatewayVerdict {
    pub object: Arc<Object<Gateway>>,
    /// Of the Gateway as a whole.
    pub refused: Option<Fault>,
    pub address_fault: Option<Fault>,
    pub listeners: Vec<ListenerVerdict>,
}

pub struct ListenerVerdict {
    pub spec: Listener,
    pub hostname: NamePattern,
    pub refused: Option<Fault>,
    pub conflicted: bool,
    pub takes_tls_routes: bool,
    pub names_other_kinds: bool,
    /// Its place in the model, if it is served.
    pub ingress: Option<usize>,
    pub attached_routes: usize,
}

impl GatewayVerdict {
    pub fn admits(&self, listener: &Listener, namespace: &str, cluster: &Snapshot) -> bool {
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

/// Oldest first, which is who keeps a hostname and port that two of them ask for.
pub fn lower(
    cluster: &Snapshot,
    classes: &[(Arc<Object<GatewayClass>>, Option<Fault>)],
    addresses: &[Address],
    settings: &ClusterSettings,
    model: &mut Declared,
    can_listen: &dyn Fn(ListenAddr) -> Result<(), BindError>,
) -> Vec<GatewayVerdict> {
    let class_of = |gateway: &Object<Gateway>| {
        classes.iter().find(|(class, _)| class.name == gateway.body.spec.gateway_class_name)
    };
    let mut gateways: Vec<_> =
        cluster.gateways.values().filter_map(|gateway| Some((gateway, &class_of(gateway)?.1))).collect();
    gateways.sort_by_cached_key(|(gateway, _)| gateway.seniority());
    let mut ports =
        Ports { settings, can_listen, model, ingresses: BTreeMap::new(), holders: HashMap::new() };
    let judge = |(object, class_fault): (&Arc<Object<Gateway>>, &Option<Fault>)| {
        let spec = &object.body.spec;
        let refused = match spec
            .addresses
            .iter()
            .find(|address| !["IPAddress", "Hostname"].contains(&address.r#type.as_str()))
        {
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
        let is_foreign = |address: &&Address| !address.value.is_empty() && !addresses.contains(address);
        let address_fault = spec.addresses.iter().find(is_foreign).map(|address| {
            ("AddressNotUsable", format!("{} is not an address of this gateway", address.value))
        });
        let serve = refused.is_none() && address_fault.is_none();
        let listeners = spec.listeners.iter().map(|listener| ports.judge(object, listener, serve)).collect();
        GatewayVerdict { object: object.clone(), refused, address_fault, listeners }
    };
    gateways.into_iter().map(judge).collect()
}

struct Ports<'a> {
    settings: &'a ClusterSettings,
    can_listen: &'a dyn Fn(ListenAddr) -> Result<(), BindError>,
    model: &'a mut Declared,
    ingresses: BTreeMap<u16, Result<usize, Fault>>,
    holders: HashMap<(u16, NamePattern), Key>,
}

impl Ports<'_> {
    fn judge(&mut self, gateway: &Object<Gateway>, spec: &Listener, serve: bool) -> ListenerVerdict {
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
        };
        if verdict.refused.is_some() || !serve {
            return verdict;
        }
        let claim = (spec.port, verdict.hostname.clone());
        // Nor may a Gateway carve names out of a wildcard that another namespace's has.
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
        match self.ingress(spec.port) {
            Ok(at) => {
                self.holders.insert(claim, gateway.key());
                self.model.ingresses[at]
                    .fences
                    .extend(Some(verdict.hostname.clone()).filter(|hostname| *hostname != NamePattern::Any));
                verdict.ingress = Some(at);
            }
            Err(why) => verdict.refused = Some(why),
        }
        verdict
    }

    fn ingress(&mut self, port: u16) -> Result<usize, Fault> {
        let open = || {
            let addr =
                self.settings.bind.map_or(ListenAddr::Every(port), |ip| ListenAddr::One((ip, port).into()));
            if self
                .model
                .ingresses
                .iter()
                .flat_map(|ingress| &ingress.listen)
                .any(|taken| taken.overlaps(addr))
            {
                return Err((
                    "PortUnavailable",
                    format!("an ingress from the gateway's files listens on {addr}"),
                ));
            }
            (self.can_listen)(addr).map_err(|error| ("PortUnavailable", error.to_string()))?;
            let ingress =
                Ingress::public(ObjectId::unscoped(Kind::GatewayPort, &format!("port-{port}")), vec![addr]);
            self.model.ingresses.push(Ingress { on_no_match: OnNoMatch::Close, ..ingress });
            Ok(self.model.ingresses.len() - 1)
        };
        self.ingresses.entry(port).or_insert_with(open).clone()
    }
}
