//! What has become of each object, and what a person has to hear of that.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;

use super::addresses::Published;
use super::backends::ServicePort;
use super::domains::DomainVerdict;
use super::fault::Fault;
use super::gateways::GatewayVerdict;
use super::ingresses::{self, IngressVerdict};
use super::policies::{Policy, PolicyVerdict};
use super::routes::{self, RouteVerdict};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::hostname::NamePattern;
use crate::model::text::Shown;
use crate::model::{ObjectId, Routing};
use crate::source::kubernetes::crds::Route;
use crate::source::kubernetes::object::{Key, Object};
use crate::source::kubernetes::objects::{BackendPolicy, GatewayClass, Kind, ListenerPolicy, RoutePolicy};

#[derive(Default)]
pub struct Verdicts {
    pub classes: Vec<(Arc<Object<GatewayClass>>, Option<Fault>)>,
    pub gateways: Vec<GatewayVerdict>,
    pub routes: Vec<RouteVerdict>,
    pub ingresses: Vec<IngressVerdict>,
    pub domains: Vec<DomainVerdict>,
    /// Those that no Domain names.
    pub unclaimed_routes: Vec<Arc<Object<Route>>>,
    pub listener_policies: Vec<PolicyVerdict<ListenerPolicy>>,
    pub route_policies: Vec<PolicyVerdict<RoutePolicy>>,
    pub backend_policies: Vec<PolicyVerdict<BackendPolicy>>,
    /// The ports of Services that some route leads to.
    pub services: HashMap<Key, Vec<ServicePort>>,
    pub published: Published,
}

/// Something about an object that only a person can fix.
pub struct Notice {
    pub about: ObjectReference,
    pub reason: &'static str,
    pub message: String,
}

impl Notice {
    pub fn new<K: Kind>(object: &Object<K>, (reason, message): Fault) -> Self {
        let about = ObjectReference {
            api_version: Some(K::resource(object.version).api_version),
            kind: Some(K::KIND.to_owned()),
            namespace: Some(object.namespace.clone()),
            name: Some(object.name.clone()),
            uid: Some(object.uid.clone()),
            ..Default::default()
        };
        Self { about, reason, message }
    }
}

impl Verdicts {
    /// Finds the names that other routes have won, which is known only once Domains have been granted theirs.
    pub fn settle(&mut self, routing: &Routing) {
        let mut winners = foldhash::HashMap::<(usize, &NamePattern), &ObjectId>::default();
        for route in routing.routes.iter().rev() {
            winners.extend(route.names().map(|name| ((route.ingress, name), &route.id)));
        }
        let take_lost = |names: &mut Vec<(usize, NamePattern)>, own: ObjectId| {
            let mut lost = Vec::new();
            names.retain(|(ingress, name)| {
                let winner = winners.get(&(*ingress, name)).filter(|winner| ***winner != own);
                lost.extend(winner.map(|winner| format!("{name} goes to the {} {winner}", winner.kind())));
                winner.is_none()
            });
            lost
        };
        for RouteVerdict { object, parents, .. } in &mut self.routes {
            for parent in parents {
                parent.lost.extend(take_lost(&mut parent.names, routes::identity(object)));
                if parent.names.is_empty() && !parent.lost.is_empty() {
                    parent
                        .refused
                        .get_or_insert(("HostnameConflict", std::mem::take(&mut parent.lost).join("; ")));
                }
            }
        }
        for IngressVerdict { object, names, faults } in &mut self.ingresses {
            faults.extend(
                take_lost(names, ingresses::identity(object))
                    .into_iter()
                    .map(|why| ("HostnameConflict", why)),
            );
        }
    }

    pub fn notices(&self) -> Vec<Notice> {
        let mut notices = Vec::new();
        for GatewayVerdict { object, refused, address_fault, listeners } in &self.gateways {
            let of_listeners = listeners.iter().filter_map(|listener| {
                let (reason, why) = listener.refused.as_ref().or(listener.unreachable.as_ref())?;
                Some((*reason, format!("the listener {}: {why}", listener.spec.name)))
            });
            let faults = refused.iter().chain(address_fault).cloned().chain(of_listeners);
            notices.extend(faults.map(|fault| Notice::new(object, fault)));
        }
        for RouteVerdict { object, parents, unresolved, .. } in &self.routes {
            let lost =
                parents.iter().flat_map(|parent| &parent.lost).map(|why| ("HostnameConflict", why.clone()));
            let faults =
                parents.iter().flat_map(|parent| &parent.refused).chain(unresolved).cloned().chain(lost);
            notices.extend(faults.map(|fault| Notice::new(object, fault)));
        }
        for IngressVerdict { object, faults, .. } in &self.ingresses {
            notices.extend(faults.iter().map(|fault| Notice::new(object, fault.clone())));
        }
        notices.extend(of_policies(&self.listener_policies));
        notices.extend(of_policies(&self.route_policies));
        notices.extend(of_policies(&self.backend_policies));
        notices
    }

    pub fn warnings(&self) -> Vec<Diagnostic> {
        let warning = |Notice { about, message, .. }| {
            let [kind, namespace, name] =
                [about.kind, about.namespace, about.name].map(Option::unwrap_or_default);
            Diagnostic::warning(
                format!("the {kind} {namespace}/{name}: {}", Shown(&message)),
                format!("see `kubectl describe --namespace {namespace} {kind} {name}`"),
            )
        };
        self.notices().into_iter().map(warning).collect()
    }
}

fn of_policies<K: Policy>(policies: &[PolicyVerdict<K>]) -> impl Iterator<Item = Notice> {
    let ours = policies.iter().filter(|policy| policy.targets.iter().any(Option::is_some));
    ours.flat_map(|PolicyVerdict { object, targets, notes, .. }| {
        let faults = targets.iter().flatten().filter_map(|verdict| verdict.clone().err());
        faults
            .chain(notes.iter().map(|note| ("Ignored", note.clone())))
            .map(|fault| Notice::new(object, fault))
    })
}
