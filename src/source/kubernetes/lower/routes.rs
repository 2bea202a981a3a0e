//! What TLSRoutes and TCPRoutes have in common: the listeners that they attach to, their backends and their policies.

use std::sync::Arc;

use super::backends::unresolved;
use super::gateways::{GatewayVerdict, ListenerVerdict};
use super::lowering::Lowering;
use super::policies::{Attachments, EffectivePolicy, STRICT, strict_fault};
use crate::model::{ActionSpec, Destination, Guards, NamePattern, Role};
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    GATEWAY_GROUP, GatewayRoute, KubeObject, ParentRef, RoutePolicy, StatusFault, object_key,
};

pub struct RouteVerdict<K> {
    pub object: Arc<KubeObject<K>>,
    /// The parents that are our Gateways.
    pub parents: Vec<ParentVerdict>,
    /// The parents that another installation with our controller's name serves.
    pub foreign_parents: Vec<ParentRef>,
    pub unresolved: Option<StatusFault>,
}

pub struct ParentVerdict {
    pub reference: ParentRef,
    pub refused: Option<StatusFault>,
    /// The names that it serves there, each with the place of its ingress. A TCPRoute has every name of its port.
    pub names: Vec<(usize, NamePattern)>,
    /// Says of each name that it doesn't serve why not.
    pub lost: Vec<StatusFault>,
}

impl<K: GatewayRoute> RouteVerdict<K> {
    pub fn new(object: &Arc<KubeObject<K>>) -> Self {
        Self { object: object.clone(), parents: Vec::new(), foreign_parents: Vec::new(), unresolved: None }
    }

    /// The parents that are our Gateways, each with its place among `gateways`. It notes the foreign ones.
    pub fn find_parents(
        &mut self,
        pass: &Lowering<'_>,
        gateways: &[GatewayVerdict],
    ) -> Vec<(usize, ParentVerdict)> {
        let cluster = pass.cluster;
        let KubeObject { namespace, body, .. } = &*self.object;
        let mut parents = Vec::new();
        for reference in
            body.spec().parent_refs.iter().filter(|to| to.group == GATEWAY_GROUP && to.kind == "Gateway")
        {
            let wanted = object_key(reference.namespace.as_ref().unwrap_or(namespace), &reference.name);
            let Some(object) = cluster.gateways.get(&wanted) else { continue };
            let reference = reference.clone();
            if let Some(gateway) = gateways.iter().position(|gateway| Arc::ptr_eq(&gateway.object, object)) {
                parents.push((
                    gateway,
                    ParentVerdict { reference, refused: None, names: Vec::new(), lost: Vec::new() },
                ));
                continue;
            }
            let class = cluster.classes.get(&object_key("", &object.body.spec.gateway_class_name));
            if class.is_some_and(|class| class.body.spec.controller_name == pass.settings.controller) {
                self.foreign_parents.push(reference);
            }
        }
        parents
    }

    pub fn destinations(&mut self, pass: &mut Lowering<'_>) -> Vec<Destination> {
        let KubeObject { namespace, body, .. } = &*self.object;
        let mut destinations = Vec::new();
        for reference in body.spec().rules.iter().flat_map(|rule| &rule.backend_refs) {
            let backend = pass.backends.resolve(reference, K::KIND, namespace).unwrap_or_else(|fault| {
                self.unresolved.get_or_insert(fault);
                unresolved(namespace, &reference.name)
            });
            let weight = reference.weight.unwrap_or(1);
            // A backend of weight 0 still answers for the route's names, so it stays under the route's guards.
            let role = if weight == 0 { Role::Drained } else { Role::Primary };
            destinations.push(Destination { role, ..Destination::new(backend, None, weight) });
        }
        destinations
    }

    pub fn policy(&self, policies: &mut Attachments<RoutePolicy>) -> EffectivePolicy<RoutePolicy> {
        let section = self.object.body.spec().rules.first().and_then(|rule| rule.name.as_deref());
        policies.effective(&self.object, section, section.as_slice())
    }

    /// Closes the route if its policies have, or if `--strict` finds a warning.
    pub fn close_if_refused<'a>(
        &mut self,
        by_policy: Option<StatusFault>,
        strict: bool,
        action: &mut ActionSpec,
        destinations: impl IntoIterator<Item = &'a mut Destination>,
    ) {
        let warning = self.unresolved.as_ref().filter(|_| strict);
        let Some(fault) = by_policy.or(warning.map(|(_, why)| strict_fault(why))) else { return };
        match fault {
            (STRICT, _) => drain_all(destinations),
            _ => action.guards = Guards::closed().shared(),
        }
        for parent in &mut self.parents {
            parent.refused.get_or_insert(fault.clone());
        }
    }
}

impl ParentVerdict {
    /// The places of the Gateway's listeners that take the route and `fit` it. If there are none, it says how far the route got.
    pub fn attach<K: GatewayRoute>(
        &mut self,
        route: &KubeObject<K>,
        gateway: &GatewayVerdict,
        cluster: &ClusterSnapshot,
        fits: impl Fn(&ListenerVerdict) -> bool,
    ) -> Vec<usize> {
        let mut listeners: Vec<_> = gateway.listeners.iter().enumerate().collect();
        let mut narrow = |keep: &dyn Fn(&ListenerVerdict) -> bool, reason, message: &str| {
            listeners.retain(|(_, listener)| keep(listener));
            if listeners.is_empty() {
                self.refused.get_or_insert_with(|| (reason, message.to_owned()));
            }
        };
        let is_named = |listener: &ListenerVerdict| {
            self.reference.section_name.as_ref().is_none_or(|name| *name == listener.spec.name)
                && self.reference.port.is_none_or(|port| port == listener.spec.port)
        };
        narrow(&is_named, "NoMatchingParent", "the Gateway has no listener with this sectionName and port");
        let allows =
            |it: &ListenerVerdict| it.route_kind == Some(K::KIND) && it.admits(&route.namespace, cluster);
        let why = format!("no {} allows {}s from this namespace", K::LISTENER, K::KIND);
        narrow(&allows, "NotAllowedByListeners", &why);
        narrow(&fits, "NoMatchingListenerHostname", "none of the route's hostnames matches a listener's");
        if listeners.iter().all(|(_, listener)| listener.ingress.is_none()) {
            let why = "its listeners are not served; see the Gateway's status";
            self.refused.get_or_insert(("NotAllowedByListeners", why.to_owned()));
        }
        listeners.into_iter().map(|(at, _)| at).collect()
    }
}

/// Closes a rule for `--strict`. Closed guards would make a side door of every other route to its Services, and so
/// one object's warning would close the others.
pub fn drain_all<'a>(destinations: impl IntoIterator<Item = &'a mut Destination>) {
    for destination in destinations {
        destination.role = Role::Drained;
    }
}
