//! Follows references to DeploymentConfigs, and checks the endpoints of those that are used.

use std::cmp::Reverse;
use std::net::{Ipv4Addr, SocketAddr};

use foldhash::{HashMap, HashMapExt, HashSet};

use super::directory::{Directory, Report};
use crate::manifest::action::{DestinationSpec, WrittenAction};
use crate::manifest::deployment::DeploymentConfig;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::Placed;
use crate::manifest::metadata::Metadata;
use crate::manifest::yaml::Place;
use crate::model::{Destination, Endpoints, Host, Ingress, ListenAddr, ObjectId, Scope};

const HTTP_PORT: u16 = 80;
const PORTS_SHOWN: usize = 20;
/// Each further port that a backend is dialled at has endpoints of its own, with their own health. So a small file
/// could ask for millions. This many take some 100 MiB.
const MAX_ADDED_ENDPOINTS: usize = 500_000;

pub struct Backends<'a> {
    deployments: Directory<'a, &'a DeploymentConfig>,
    used: Vec<BackendUse<'a>>,
    /// Places in `used`. Many routes may share a backend, whose faults are reported once.
    by_id: HashMap<&'a ObjectId, usize>,
    /// The last reference that was followed, and its place in `used`. Neighbouring routes often repeat it.
    last: Option<(&'a Scope, &'a str, usize)>,
}

struct BackendUse<'a> {
    deployment: &'a DeploymentConfig,
    /// The `port` of each destination that leads here, and where that destination is written.
    ports: Vec<(Option<u16>, &'a Place)>,
}

impl BackendUse<'_> {
    fn added_endpoints(&self) -> usize {
        self.ports.len().saturating_sub(1) * self.deployment.endpoints.len()
    }
}

impl<'a> Backends<'a> {
    pub fn new(deployments: Directory<'a, &'a DeploymentConfig>) -> Self {
        Self { deployments, used: Vec::new(), by_id: HashMap::new(), last: None }
    }

    /// The destinations of an action in the scope `from`, and those of its `http`.
    pub fn of_action(
        &mut self,
        from: &'a Scope,
        action: &'a WrittenAction,
        report: &mut Report<'_>,
    ) -> [Vec<Destination>; 2] {
        let own: Vec<_> =
            action.destinations.iter().filter_map(|to| self.destination(from, to, None, report)).collect();
        let Some(http) = &action.http else { return [own, Vec::new()] };
        for to in own.iter().filter(|_| action.spec.http_port.is_some()) {
            self.used[self.by_id[&to.backend.id]].ports.push((action.spec.http_port, &http.place));
        }
        let http =
            http.destinations.iter().filter_map(|to| self.destination(from, to, Some(HTTP_PORT), report));
        [own, http.collect()]
    }

    /// `usual_port` takes the place of 443, for a backend that names no port anywhere.
    fn destination(
        &mut self,
        from: &'a Scope,
        written: &'a DestinationSpec,
        usual_port: Option<u16>,
        report: &mut Report<'_>,
    ) -> Option<Destination> {
        let name = written.deployment.value.as_str();
        let at = match self.last {
            Some((scope, last, at)) if last == name && scope == from => at,
            _ => self.use_of(self.deployments.resolve(from, &written.deployment, report)?),
        };
        self.last = Some((from, name, at));
        let BackendUse { deployment, ports } = &mut self.used[at];
        if let Some(port) = &written.port {
            check_port(port, deployment, report);
        }
        let usual_port = usual_port.filter(|_| deployment.names_no_port());
        let port = written.port.as_ref().map(|port| port.value).or(usual_port);
        if ports.last().is_none_or(|(last, _)| *last != port) {
            ports.push((port, &written.deployment.place));
        }
        let destination = Destination::new(deployment.backend.clone(), port, written.weight);
        Some(Destination { role: written.role, ..destination })
    }

    /// Whether a destination that [`Self::of_action`] gave is dialled at 443 only because nothing names a port.
    pub fn lacks_port(&self, to: &Destination) -> bool {
        to.port.is_none() && self.used[self.by_id[&to.backend.id]].deployment.names_no_port()
    }

    /// For a Route, whose trouble fails its Domain and never a configuration. So its endpoints aren't checked here.
    pub fn workload(
        &mut self,
        from: &Scope,
        name: &Placed<String>,
        report: &mut Report<'_>,
    ) -> Option<Destination> {
        let deployment = self.deployments.resolve(from, name, report)?;
        self.use_of(deployment);
        Some(Destination::new(deployment.backend.clone(), None, 100))
    }

    /// Gives the endpoints of the backends in use.
    pub fn finish(mut self, ingresses: &[Ingress], report: &mut Report<'_>) -> Endpoints {
        let addresses = ingresses.iter().flat_map(Ingress::tcp_addresses).collect();
        let mut listeners = OwnListeners { addresses, reached: HashMap::new() };
        for BackendUse { ports, .. } in &mut self.used {
            ports.sort_by_key(|(port, _)| *port);
            ports.dedup_by_key(|(port, _)| *port);
        }
        for (place, message, help) in self.used.iter().flat_map(|used| used.deployment.template_faults()) {
            report.error(place, message, help);
        }
        if self.is_within_limit(report) {
            for used in self.used.iter().filter(|used| !used.ports.is_empty()) {
                check_endpoints(used, &mut listeners, report);
            }
        }
        let deployments = self.used.iter().map(|used| used.deployment);
        deployments.map(|deployment| (deployment.metadata.id.clone(), deployment.endpoints.clone())).collect()
    }

    /// Its place in `used`.
    fn use_of(&mut self, deployment: &'a DeploymentConfig) -> usize {
        let at = *self.by_id.entry(&deployment.metadata.id).or_insert(self.used.len());
        if at == self.used.len() {
            self.used.push(BackendUse { deployment, ports: Vec::new() });
        }
        at
    }

    /// Blames the largest first, until the others would fit.
    fn is_within_limit(&self, report: &mut Report<'_>) -> bool {
        let mut total: usize = self.used.iter().map(BackendUse::added_endpoints).sum();
        if total <= MAX_ADDED_ENDPOINTS {
            return true;
        }
        let mut largest: Vec<_> = self.used.iter().collect();
        largest.sort_by_key(|used| Reverse(used.added_endpoints()));
        for used @ BackendUse { deployment, ports } in largest {
            let (Some((_, place)), true) = (ports.last(), total > MAX_ADDED_ENDPOINTS) else { break };
            let message = format!(
                "dialling the {} endpoints of `{}` at {} ports passes the limit of 500,000 endpoints that `port` may add",
                deployment.endpoints.len(),
                deployment.metadata.id,
                ports.len()
            );
            let error = Diagnostic::error(message, "use fewer ports, or split it among several gateways");
            report.findings.push(error.at(place.locate()).against(deployment.metadata.name.place.locate()));
            total -= used.added_endpoints();
        }
        false
    }
}

fn check_port(written: &Placed<u16>, deployment: &DeploymentConfig, report: &mut Report<'_>) {
    let Placed { value: port, place } = written;
    if deployment.ports.is_empty() || deployment.ports.contains(port) {
        return;
    }
    report.findings.push_with(Severity::Error, || {
        let ports: Vec<_> = deployment.ports.iter().take(PORTS_SHOWN).map(u16::to_string).collect();
        let message = format!("port {port} is not among the `ports` of `{}`", deployment.metadata.id);
        let error = Diagnostic::error(message, format!("use one of {}, or add it there", ports.join(", ")));
        error.at(place.locate()).against(deployment.metadata.name.place.locate())
    });
}

/// Whether each port that `drain` names is a rule's, or that of an endpoint which its entry can name.
fn is_drain_dialled(BackendUse { deployment, ports }: &BackendUse<'_>) -> bool {
    let backend = &deployment.backend;
    let own =
        || deployment.endpoints.iter().map(|each| (&each.host, each.port.unwrap_or(backend.default_port)));
    let written: HashSet<_> = own().collect();
    let of_names: HashSet<_> = own().filter(|(host, _)| host.is_looked_up()).map(|(_, port)| port).collect();
    let of_rules: HashSet<_> = ports.iter().filter_map(|(port, _)| *port).collect();
    backend.drain.iter().filter_map(|entry| Some((&entry.host, entry.port?))).all(|(host, port)| {
        of_rules.contains(&port)
            || written.contains(&(host, port))
            || (matches!(host, Host::Ip(_)) && of_names.contains(&port))
    })
}

/// The gateway's TCP listeners. To tell whether an address reaches one can take a socket, so each is judged once.
struct OwnListeners {
    addresses: Vec<ListenAddr>,
    reached: HashMap<SocketAddr, Option<ListenAddr>>,
}

impl OwnListeners {
    fn reached_by(&mut self, target: SocketAddr) -> Option<ListenAddr> {
        let find = || self.addresses.iter().copied().find(|listener| listener.is_reached_by(target));
        *self.reached.entry(target).or_insert_with(find)
    }
}

fn check_endpoints(used: &BackendUse<'_>, listeners: &mut OwnListeners, report: &mut Report<'_>) {
    let BackendUse { deployment, ports } = used;
    let Metadata { id, name, .. } = &deployment.metadata;
    if deployment.lacks_address {
        let message = format!("`{id}` has no `endpoints`, and its name is not a DNS name");
        report.error(&name.place, message, "add `spec.endpoints`");
    }
    let backend = &deployment.backend;
    if !backend.drain.is_empty() && backend.by_name.is_none() && !is_drain_dialled(used) {
        let message = format!("an entry in the `drain` of `{id}` has a port that no rule dials");
        report.error(&name.place, message, "correct the port, or leave it out to drain every port");
    }
    for (endpoint, place) in deployment.endpoints.iter().zip(&deployment.endpoint_places) {
        if let Some(template) = endpoint.host.template().filter(|template| template.builds_address()) {
            let message = format!("`{template}` gives an IP address, which is refused for every client");
            report.warn(place, message, "write a DNS name, or give each address a rule of its own");
        }
    }
    for &(port, reference) in ports {
        let destination = Destination::new(deployment.backend.clone(), port, 0);
        for (target, place) in destination.targets(&deployment.endpoints).zip(&deployment.endpoint_places) {
            let ip = match &target.host {
                Host::Ip(ip) => *ip,
                Host::Name(name) if &**name == "localhost" => Ipv4Addr::LOCALHOST.into(),
                host if !host.is_on_ip() && port.is_some() => {
                    let message = format!(
                        "the endpoint `{target}` has no ports, so `port` and `httpPort` can't apply to it"
                    );
                    let error =
                        Diagnostic::error(message, "remove that field, or give the backend an IP address");
                    report.findings.push(error.at(reference.locate()).against(place.locate()));
                    continue;
                }
                _ => continue,
            };
            let addr = SocketAddr::new(ip, target.port);
            if let Some(listener) = listeners.reached_by(addr) {
                report.findings.push_with(Severity::Error, || {
                    let message = format!(
                        "the endpoint `{target}` is the gateway's own listener `{listener}`, so connections would loop"
                    );
                    let error = Diagnostic::error(message, "give the backend's address, or listen elsewhere");
                    error.at(place.locate()).against(reference.locate())
                });
            }
        }
    }
}
