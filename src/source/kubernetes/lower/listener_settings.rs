//! Applies ListenerPolicies: their guards to a listener's routes, and what acts before the name is known to its port.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::gateways::GatewayVerdict;
use super::lowering::Lowering;
use super::policies::{Attachments, EffectivePolicy, PolicyVerdict};
use crate::manifest::ingress::{IngressSpec, NonTlsSpec};
use crate::manifest::policy::PolicyPart;
use crate::model::{
    Condition, Declared, Destination, Guards, Kind, Listener, ObjectId, RouteBuilder, Scope, Section,
};
use crate::source::kubernetes::objects::ListenerPolicy;

/// These bear on every listener of a port, whoever owns it.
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

pub fn apply(pass: &mut Lowering<'_>, gateways: &mut [GatewayVerdict]) -> Vec<PolicyVerdict<ListenerPolicy>> {
    let mut policies = Attachments::new(&pass.cluster.listener_policies, pass.settings, |_| Ok(()));
    let own_namespace = &pass.settings.namespace;
    // Those that may set up ports go first, so that the others' values are compared with what the ports get.
    let mut gateways: Vec<_> = gateways.iter_mut().collect();
    gateways.sort_by_key(|gateway| gateway.object.namespace != *own_namespace);
    let mut decided = HashMap::<(usize, &str), Value>::new();
    for GatewayVerdict { object, listeners, .. } in gateways {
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
                        match spec.non_tls.as_ref().filter(|_| field == "nonTls") {
                            Some(written) => non_tls_destination(pass, written)
                                .map(|to| non_tls = Some((at, to, written.action.clone()))),
                            None => set(pass, at, field, spec),
                        }
                    }
                };
                applied.unwrap_or_else(|why| policies.ignore(&mut effective, field, &why));
            }

            let name = format!("{}/{}", object.name, listener.spec.name);
            let id = ObjectId::new(Kind::GatewayListener, Scope::of_namespace(&object.namespace), &name);
            listener.section = section(id, &effective);
            if let Some((at, to, action)) = non_tls {
                let model = &mut *pass.model;
                let route = RouteBuilder::of_ingress(&model.ingresses, at).within(listener.section.as_ref());
                let route = route.other_protocol(vec![to], &action).finish();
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

/// Gives the ingress at the place `at` one of the `PORT_FIELDS`, other than `nonTls`.
fn set(pass: &mut Lowering<'_>, at: usize, field: &str, spec: &IngressSpec) -> Result<(), String> {
    let ingress = &mut pass.model.ingresses[at];
    match field {
        "acceptProxyProtocol" => ingress.proxy_peers = spec.settings.proxy_peers.clone(),
        "postgres" => ingress.postgres = spec.settings.postgres,
        "helloTimeout" => ingress.hello_timeout = spec.settings.hello_timeout,
        "quic" if spec.quic => ingress.add_quic(),
        "quic" => {}
        "quicIdleTimeout" => ingress.quic_idle_timeout = spec.settings.quic_idle_timeout,
        "onNoMatch" => ingress.on_no_match = spec.settings.on_no_match,
        "httpListen" => {
            for listener in &spec.listeners {
                let addr = pass.free(listener.value.addr)?;
                pass.model.ingresses[at].listeners.push(Listener { addr, ..listener.value });
            }
        }
        _ => return Err("a port has no such setting".to_owned()),
    }
    Ok(())
}

/// Here `deploymentConfig` is a Service of the policy's namespace, and `port` one of that Service's.
fn non_tls_destination(pass: &mut Lowering<'_>, written: &NonTlsSpec) -> Result<Destination, String> {
    let wanted = written.destination.port.as_ref().map(|port| port.value);
    let backend =
        pass.backends.service(&pass.settings.namespace, &written.destination.deployment.value, |ports| {
            ports.into_iter().find(|port| wanted.is_none() || port.port == wanted)
        });
    Ok(Destination::new(backend.map_err(|(_, why)| why)?, None, 1))
}

/// The `nonTls` that a port got first would let in the clients whom a later one keeps out.
fn close_non_tls(at: usize, model: &mut Declared) {
    let rules =
        model.routes.iter_mut().filter(|route| route.ingress == at).flat_map(|route| &mut route.rules);
    for rule in rules.filter(|rule| rule.condition == Condition::OtherProtocol) {
        rule.action.guards = Guards::closed().shared();
    }
}
