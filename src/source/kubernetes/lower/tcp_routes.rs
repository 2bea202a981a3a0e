//! TCPRoutes. A TCP listener has its port to itself, and its oldest route is that port's `forward`.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::gateways::GatewayVerdict;
use super::lowering::Lowering;
use super::policies::Attachments;
use super::routes::RouteVerdict;
use crate::model::{Kind, NamePattern, RouteBuilder};
use crate::source::kubernetes::objects::{RoutePolicy, TcpRoute, oldest_first};

/// The reason of a route whose listener an older one has.
pub const SUPERSEDED: &str = "Superseded";

pub fn lower(
    pass: &mut Lowering<'_>,
    gateways: &mut [GatewayVerdict],
    policies: &mut Attachments<RoutePolicy>,
) -> Vec<RouteVerdict<TcpRoute>> {
    let mut verdicts = Vec::new();
    // A route that is broken or closed still has its ports, so that its clients never go to another's backend.
    let mut winners = HashMap::new();
    for object in oldest_first(&pass.cluster.tcp_routes) {
        let id = object.id(Kind::GatewayTcpRoute);
        let mut verdict = RouteVerdict::new(object);
        let mut attached = BTreeSet::new();
        let mut won = Vec::new();
        for (gateway, mut parent) in verdict.find_parents(pass, gateways) {
            for at in parent.attach(object, &gateways[gateway], pass.cluster, |_| true) {
                let listener = &mut gateways[gateway].listeners[at];
                listener.attached_routes += usize::from(attached.insert((gateway, at)));
                let Some(ingress) = listener.ingress else { continue };
                let winner = winners.entry(ingress).or_insert_with(|| {
                    won.push((ingress, listener.section.clone()));
                    id.clone()
                });
                if *winner == id {
                    parent.names.push((ingress, NamePattern::Any));
                } else {
                    let why = format!(
                        "the older TCPRoute {winner} gets every connection to the listener {}",
                        listener.spec.name
                    );
                    parent.lost.push((SUPERSEDED, why));
                }
            }
            verdict.parents.push(parent);
        }
        if !verdict.parents.is_empty() {
            let mut destinations = verdict.destinations(pass);
            let mut effective = verdict.policy(policies);
            let mut action = Arc::unwrap_or_clone(effective.spec.take().unwrap_or_default().spec);
            for field in ["httpPort", "http"] {
                policies.ignore(&mut effective, field, "nothing is read of a TCPRoute's connections");
            }
            verdict.close_if_refused(effective.closed, pass.settings.strict, &mut action, &mut destinations);
            for (ingress, section) in won {
                let route =
                    RouteBuilder::new(id.clone(), &pass.model.ingresses, ingress).within(section.as_ref());
                let route = route.forward(destinations.clone(), &action).finish();
                pass.model.routes.push(route);
            }
        }
        verdicts.push(verdict);
    }
    verdicts
}
