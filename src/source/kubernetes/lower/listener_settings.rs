//! Applies ListenerPolicies: their guards to a listener's routes, and what acts before the name is known to its port.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::backends::Backends;
use super::gateways::GatewayVerdict;
use super::policies::Attachments;
use super::ports::Ports;
use crate::manifest::ingress::IngressSpec;
use crate::model::{Declared, Destination, Guards, Kind, Listener, ObjectId, RouteBuilder, Scope, Section};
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

pub fn apply(
    gateways: &mut [GatewayVerdict],
    policies: &mut Attachments<ListenerPolicy>,
    ports: &Ports<'_>,
    backends: &mut Backends<'_>,
    model: &mut Declared,
) {
    let mut decided = HashMap::<(usize, &str), Value>::new();
    for GatewayVerdict { object, listeners, .. } in gateways {
        let names: Vec<_> =
            object.body.spec.listeners.iter().map(|listener| listener.name.as_str()).collect();
        for listener in listeners {
            let mut effect = policies.effect(object, Some(&listener.spec.name), &names);
            let written = policies.read(&mut effect);
            if written.is_none() && effect.closed.is_none() {
                continue;
            }
            let settings = written.as_ref().map(|written| &written.settings);
            let name = format!("{}/{}", object.name, listener.spec.name);
            let section = Arc::new(Section {
                id: ObjectId::new(Kind::GatewayListener, Scope::of_namespace(&object.namespace), &name),
                guards: settings
                    .filter(|_| effect.closed.is_none())
                    .map_or_else(Guards::closed, |it| it.guards.clone())
                    .into(),
                idle_timeout: settings
                    .filter(|_| effect.fields.contains_key("idleTimeout"))
                    .map(|it| it.idle_timeout),
            });
            listener.unreachable =
                effect.closed.clone().map(|why| ("Invalid", why)).or(listener.unreachable.take());
            listener.section = Some(section.clone());
            // A listener that has lost its hostname still sets up the port, which the winner's clients come by.
            let Some((written, at)) = written.zip(ports.opened(listener.spec.port)) else { continue };
            for (field, value) in
                PORT_FIELDS.into_iter().filter_map(|field| Some((field, effect.fields.get(field)?)))
            {
                let own = &ports.settings.namespace;
                let applied = match decided.get(&(at, field)) {
                    _ if object.namespace != *own => {
                        Err(format!("Gateways share ports, so it counts only from the namespace {own}"))
                    }
                    Some(earlier) if earlier == value => Ok(()),
                    Some(_) => {
                        Err(format!("an earlier listener has set it for the port {}", listener.spec.port))
                    }
                    None => {
                        decided.insert((at, field), value.clone());
                        Port { at, written: &written, section: &section, ports, backends, model }.set(field)
                    }
                };
                applied.unwrap_or_else(|why| policies.note(&effect, field, &why));
            }
        }
    }
}

struct Port<'a, 'b> {
    at: usize,
    written: &'a IngressSpec,
    section: &'a Arc<Section>,
    ports: &'a Ports<'a>,
    backends: &'a mut Backends<'b>,
    model: &'a mut Declared,
}

impl Port<'_, '_> {
    fn set(self, field: &str) -> Result<(), String> {
        let (ingress, written) = (&mut self.model.ingresses[self.at], &self.written.settings);
        match field {
            "acceptProxyProtocol" => ingress.proxy_peers = written.proxy_peers.clone(),
            "postgres" => ingress.postgres = written.postgres,
            "helloTimeout" => ingress.hello_timeout = written.hello_timeout,
            "quic" if self.written.quic => ingress.add_quic(),
            "quic" => {}
            "quicIdleTimeout" => ingress.quic_idle_timeout = written.quic_idle_timeout,
            "onNoMatch" => ingress.on_no_match = written.on_no_match,
            "httpListen" => return self.listen_for_http(),
            "nonTls" => return self.route_non_tls(),
            _ => return Err("a port has no such setting".to_owned()),
        }
        Ok(())
    }

    fn listen_for_http(self) -> Result<(), String> {
        for listener in &self.written.listeners {
            let addr = self.ports.free(listener.value.addr, self.model)?;
            self.model.ingresses[self.at].listeners.push(Listener { addr, ..listener.value });
        }
        Ok(())
    }

    /// Its `deploymentConfig` is a Service of the policy's namespace, and its `port` one of that Service's.
    fn route_non_tls(self) -> Result<(), String> {
        let Some(non_tls) = &self.written.non_tls else { return Ok(()) };
        let (namespace, to) = (&self.ports.settings.namespace, &non_tls.destination);
        let wanted = to.port.as_ref().map(|port| port.value);
        let backend = self.backends.service(namespace, &to.deployment.value, |ports| {
            ports.into_iter().find(|port| wanted.is_none() || port.port == wanted)
        });
        let destination = Destination::new(backend.map_err(|(_, why)| why)?, None, 1);
        let route = RouteBuilder::of_ingress(&self.model.ingresses, self.at).within(Some(self.section));
        self.model.routes.push(route.other_protocol(vec![destination], &non_tls.action).finish());
        self.model.ingresses[self.at].after_silence = self.written.settings.after_silence;
        Ok(())
    }
}
