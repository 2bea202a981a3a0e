//! Ingresses with ingress-nginx's `ssl-passthrough`, served as they are written.

use std::sync::Arc;

use serde_json::json;

use super::backends::{Backends, unresolved};
use super::fault::Fault;
use super::gateways::{GatewayVerdict, closest};

use super::ports::Ports;

use crate::manifest::policy::{Fields, PolicyPart};
use crate::model::hostname::NamePattern;
use crate::model::{
    ActionSpec, Declared, Destination, Guards, Kind, Match, ObjectId, RouteBuilder, Scope, Section,
};
use crate::source::kubernetes::cluster::Snapshot;
use crate::source::kubernetes::object::Object;
use crate::source::kubernetes::objects::{Ingress, IngressRule};

const PREFIX: &str = "nginx.ingress.kubernetes.io/";
/// An annotation whose name holds one of these keeps clients out, or may.
const RESTRICTING: [&str; 9] = [
    "auth",
    "snippet",
    "modsecurity",
    "owasp",
    "limit-rp",
    "rate-limit",
    "source-range",
    "denylist",
    "satisfy",
];
/// Passthrough makes these true, or leaves them nothing to do.
const HARMLESS: [&str; 4] = ["ssl-passthrough", "backend-protocol", "ssl-redirect", "force-ssl-redirect"];

pub struct IngressVerdict {
    pub object: Arc<Object<Ingress>>,
    /// Each with its ingress in the model.
    pub names: Vec<(usize, NamePattern)>,
    /// An Ingress has no conditions, so these become Events alone.
    pub faults: Vec<Fault>,
}

pub fn identity(ingress: &Object<Ingress>) -> ObjectId {
    ObjectId::new(Kind::Ingress, Scope::of_namespace(&ingress.namespace), &ingress.name)
}

/// They come after the TLSRoutes, oldest first, which is who keeps a host that two of them name.
pub fn lower(
    cluster: &Snapshot,
    gateways: &[GatewayVerdict],
    ports: &mut Ports<'_>,
    backends: &mut Backends<'_>,
    model: &mut Declared,
) -> Vec<IngressVerdict> {
    let Some((class, port)) = &ports.settings.ingresses else { return Vec::new() };
    let ingress = ports.ingress(*port, model);
    let is_ours = |object: &&Arc<Object<Ingress>>| {
        object.body.spec.ingress_class_name.as_ref().or(object.annotations.get("kubernetes.io/ingress.class"))
            == Some(class)
    };
    let mut objects: Vec<_> = cluster.ingresses.values().filter(is_ours).collect();
    objects.sort_by_cached_key(|object| object.seniority());
    let judge = |object: &Arc<Object<Ingress>>| {
        let mut verdict = IngressVerdict { object: object.clone(), names: Vec::new(), faults: Vec::new() };
        let passthrough = object.annotations.get(&format!("{PREFIX}ssl-passthrough"));
        match (&ingress, passthrough.map(String::as_str)) {
            // These are the words that Go's parser, and so ingress-nginx, takes for true.
            (Ok(at), Some("true" | "True" | "TRUE" | "t" | "T" | "1")) => {
                verdict.serve(*at, cluster, gateways, backends, model)
            }
            (Ok(_), _) => verdict.faults.push((
                "NotPassthrough",
                format!("snigate never decrypts, so it serves only Ingresses with {PREFIX}ssl-passthrough"),
            )),
            (Err(fault), _) => verdict.faults.push(fault.clone()),
        }
        verdict
    };
    objects.into_iter().map(judge).collect()
}

impl IngressVerdict {
    fn serve(
        &mut self,
        at: usize,
        cluster: &Snapshot,
        gateways: &[GatewayVerdict],
        backends: &mut Backends<'_>,
        model: &mut Declared,
    ) {
        let (object, port) = (self.object.clone(), model.ingresses[at].listeners[0].addr.port());
        let guards = self.guards().unwrap_or_else(|why| {
            self.faults.push(("Closed", format!("every client is refused: {why}")));
            Guards::closed()
        });
        let action = ActionSpec { guards: guards.shared(), ..ActionSpec::default() };
        if object.body.spec.rules.is_empty() {
            self.faults.push(("HostRefused", "it has no rule, and so no host to route by".to_owned()));
        }
        for rule in &object.body.spec.rules {
            let host = NamePattern::parse(&rule.host)
                .map_err(|_| "a rule without a host can't be routed".to_owned());
            let (host, section) = match host.and_then(|host| {
                Ok((host.clone(), section(&host, port, &object.namespace, cluster, gateways)?))
            }) {
                Ok(placed) => placed,
                Err(why) => {
                    self.faults.push(("HostRefused", why));
                    continue;
                }
            };
            let destinations = vec![self.destination(rule, backends)];
            let route = RouteBuilder::new(identity(&object), &model.ingresses, at).within(section);
            model.routes.push(route.tls(Match::of_names(vec![host.clone()]), destinations, &action).finish());
            self.names.push((at, host));
        }
    }

    /// As in ingress-nginx, it is that of the path `/`, or else the default one.
    fn destination(&mut self, rule: &IngressRule, backends: &mut Backends<'_>) -> Destination {
        let Object { namespace, body: Ingress { spec }, .. } = &*self.object;
        let root = rule.http.paths.iter().find(|path| ["/", ""].contains(&path.path.as_str()));
        if rule.http.paths.len() > usize::from(root.is_some()) {
            self.faults.push((
                "Ignored",
                format!("the paths of {} other than / are ignored, since no request is seen", rule.host),
            ));
        }
        let backend = match root
            .map(|path| &path.backend)
            .or(spec.default_backend.as_ref())
            .and_then(|to| to.service.as_ref())
        {
            Some(to) => backends.service(namespace, &to.name, |ports| {
                ports.into_iter().find(|port| {
                    to.port.name.as_ref().map_or(port.port == to.port.number, |name| port.name == *name)
                })
            }),
            None => Err(("BackendNotFound", format!("{} has no Service for the path /", rule.host))),
        };
        let backend = backend
            .map_err(|fault| self.faults.push(fault))
            .unwrap_or_else(|()| unresolved(namespace, &rule.host));
        Destination::new(backend, None, 1)
    }

    fn guards(&mut self) -> Result<Guards, String> {
        let (mut guards, mut ignored) = (Guards::default(), Vec::new());
        for (name, value) in
            self.object.annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value)))
        {
            let list = || json!(value.split(',').map(str::trim).collect::<Vec<_>>());
            let (field, value) = match name {
                "whitelist-source-range" | "allowlist-source-range" => ("allow", list()),
                "denylist-source-range" => ("deny", list()),
                "limit-connections" => ("maxConnectionsPerClient", json!(value)),
                _ if RESTRICTING.iter().any(|word| name.contains(word)) && value != "false" => {
                    return Err(format!(
                        "{PREFIX}{name} restricts access, and can't be honoured without decrypting"
                    ));
                }
                _ => {
                    ignored.extend((!HARMLESS.contains(&name)).then_some(name));
                    continue;
                }
            };
            let (action, _) = ActionSpec::from_fields(&Fields::from_iter([(field.to_owned(), value)]))
                .map_err(|why| format!("{PREFIX}{name}: {why}"))?;
            let read = action.guards.unwrap_or_default();
            guards.max_connections_per_client =
                guards.max_connections_per_client.or(read.max_connections_per_client);
            guards = guards.restricted_by(&read);
        }
        if !ignored.is_empty() {
            self.faults
                .push(("Ignored", format!("these annotations have no effect: {}", ignored.join(", "))));
        }
        Ok(guards)
    }
}

/// A host within a listener's hostname is under that listener's rules, as a TLSRoute's would be.
fn section<'a>(
    host: &NamePattern,
    port: u16,
    namespace: &str,
    cluster: &Snapshot,
    gateways: &'a [GatewayVerdict],
) -> Result<Option<&'a Arc<Section>>, String> {
    let closest = closest(gateways, port, host);
    match closest {
        Some((gateway, listener))
            if listener.hostname != NamePattern::Any
                && !gateway.admits(&listener.spec, namespace, cluster) =>
        {
            let Object { namespace, name, .. } = &*gateway.object;
            Err(format!(
                "{host} belongs to a listener of the Gateway {namespace}/{name}, which allows no routes from here"
            ))
        }
        _ => Ok(closest.and_then(|(_, listener)| listener.section.as_ref())),
    }
}
