//! Follows references to DeploymentConfigs, and checks the endpoints of those that are used.

use std::cmp::Reverse;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet};
use smallvec::SmallVec;

use super::directory::{Directory, Report};
use crate::manifest::action::{DestinationSpec, WrittenAction};
use crate::manifest::deployment::DeploymentConfig;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::Placed;
use crate::manifest::metadata::Metadata;
use crate::manifest::yaml::Place;
use crate::model::{Destination, Endpoints, Host, Ingress, ListenAddr, Locality, Scope};

const HTTP_PORT: u16 = 80;
const PORTS_SHOWN: usize = 20;
/// Each further port that a backend is dialled at has endpoints of its own, with their own health. So a small file
/// could ask for millions. This many take some 100 MiB.
const MAX_ADDED_ENDPOINTS: usize = 500_000;

type Deployments<'a> = Directory<'a, &'a Arc<DeploymentConfig>>;

pub struct Backends<'a> {
    deployments: Deployments<'a>,
    /// What has been followed since [`Self::take_references`].
    references: Vec<Reference>,
    /// Those of Routes, which serve Domains.
    workloads: Vec<&'a DeploymentConfig>,
    /// The last name that was followed, and where it led. Neighbouring routes often repeat it.
    last: Option<(&'a Scope, &'a str, &'a Arc<DeploymentConfig>)>,
}

/// Where a destination leads.
pub struct Reference {
    deployment: Arc<DeploymentConfig>,
    port: Option<u16>,
    /// Where the destination is written.
    place: Place,
}

impl Reference {
    /// The name that it was found by.
    pub fn name(&self) -> &str {
        self.deployment.metadata.id.name()
    }
}

struct BackendUse<'a> {
    deployment: &'a DeploymentConfig,
    /// The `port` of each destination that leads here, and where that destination is written.
    ports: SmallVec<[(Option<u16>, &'a Place); 1]>,
}

impl BackendUse<'_> {
    fn added_endpoints(&self) -> usize {
        self.ports.len().saturating_sub(1) * self.deployment.endpoints.len()
    }
}

impl<'a> Backends<'a> {
    pub fn new(deployments: Deployments<'a>) -> Self {
        Self { deployments, references: Vec::new(), workloads: Vec::new(), last: None }
    }

    /// The destinations of an action in the scope `from`, and those of its `http`.
    pub fn of_action(
        &mut self,
        from: &'a Scope,
        action: &'a WrittenAction,
        report: &mut Report<'_>,
    ) -> [Vec<Destination>; 2] {
        let first = self.references.len();
        let own: Vec<_> =
            action.destinations.iter().filter_map(|to| self.destination(from, to, None, report)).collect();
        let Some(http) = &action.http else { return [own, Vec::new()] };
        if let port @ Some(_) = action.spec.http_port {
            for at in first..self.references.len() {
                let deployment = self.references[at].deployment.clone();
                self.references.push(Reference { deployment, port, place: http.place.clone() });
            }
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
        let Placed { value: name, place } = &written.deployment;
        let deployment = match self.last {
            Some((scope, last, deployment)) if *last == **name && scope == from => deployment,
            _ => self.deployments.resolve(from, &written.deployment, report)?,
        };
        self.last = Some((from, name, deployment));
        if let Some(port) = &written.port {
            check_port(port, deployment, report);
        }
        let usual_port = usual_port.filter(|_| deployment.names_no_port());
        let port = written.port.as_ref().map(|port| port.value).or(usual_port);
        self.references.push(Reference { deployment: deployment.clone(), port, place: place.clone() });
        let destination = Destination::new(deployment.backend.clone(), port, written.weight);
        Some(Destination { role: written.role, ..destination })
    }

    /// Whether a destination that [`Self::of_action`] gave is dialled at 443 only because nothing names a port.
    pub fn lacks_port(&self, to: &Destination) -> bool {
        let id = &to.backend.id;
        let found = self.deployments.narrowest(id.scope(), id.name());
        to.port.is_none() && found.iter().any(|(_, deployment)| deployment.names_no_port())
    }

    /// For a Route, whose trouble fails its Domain and never a configuration. So its endpoints aren't checked here.
    pub fn workload(
        &mut self,
        from: &Scope,
        name: &Placed<String>,
        report: &mut Report<'_>,
    ) -> Option<Destination> {
        let deployment = self.deployments.resolve(from, name, report)?;
        self.workloads.push(deployment);
        Some(Destination::new(deployment.backend.clone(), None, 100))
    }

    /// What has been followed since the last call: the first reference to each backend at each port.
    pub fn take_references(&mut self) -> Box<[Reference]> {
        let mut seen = HashSet::default();
        self.references.retain(|to| seen.insert((Arc::as_ptr(&to.deployment), to.port)));
        self.references.drain(..).collect()
    }

    /// Gives the endpoints of the backends in use. `taken` has all that [`Self::take_references`] has given, in this
    /// load or for the routes that it keeps.
    pub fn finish<'r>(
        &'r self,
        taken: impl Iterator<Item = &'r Reference>,
        ingresses: &[Ingress],
        report: &mut Report<'_>,
    ) -> Endpoints {
        let dialled = taken.chain(&self.references).map(|to| (&*to.deployment, Some((to.port, &to.place))));
        // Many routes may share a backend, whose faults are reported once.
        let mut places = HashMap::new();
        let mut used = Vec::new();
        for (deployment, port) in dialled.chain(self.workloads.iter().map(|workload| (*workload, None))) {
            let at = *places.entry(std::ptr::from_ref(deployment)).or_insert(used.len());
            if at == used.len() {
                used.push(BackendUse { deployment, ports: SmallVec::new() });
            }
            used[at].ports.extend(port);
        }
        for BackendUse { ports, .. } in &mut used {
            ports.sort_by_key(|(port, _)| *port);
            ports.dedup_by_key(|(port, _)| *port);
        }
        for (place, message, help) in used.iter().flat_map(|used| used.deployment.template_faults()) {
            report.error(place, message, help);
        }
        if is_within_limit(&used, report) {
            let addresses = ingresses.iter().flat_map(Ingress::tcp_addresses).collect();
            let mut listeners =
                OwnListeners { addresses, reached: HashMap::new(), locality: Locality::default() };
            for used in used.iter().filter(|used| !used.ports.is_empty()) {
                check_endpoints(used, &mut listeners, report);
            }
        }
        let deployments = used.iter().map(|used| used.deployment);
        deployments.map(|deployment| (deployment.metadata.id.clone(), deployment.endpoints.clone())).collect()
    }
}

/// Blames the largest first, until the others would fit.
fn is_within_limit(used: &[BackendUse<'_>], report: &mut Report<'_>) -> bool {
    let mut total: usize = used.iter().map(BackendUse::added_endpoints).sum();
    if total <= MAX_ADDED_ENDPOINTS {
        return true;
    }
    let mut largest: Vec<_> = used.iter().collect();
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
        report.findings.push(error.at(place.locate()).against(deployment.metadata.place.locate()));
        total -= used.added_endpoints();
    }
    false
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
        error.at(place.locate()).against(deployment.metadata.place.locate())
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

/// The gateway's TCP listeners. To tell whether an address reaches one can take system calls, so each is judged once.
struct OwnListeners {
    addresses: Vec<ListenAddr>,
    reached: HashMap<SocketAddr, Option<ListenAddr>>,
    locality: Locality,
}

impl OwnListeners {
    fn reached_by(&mut self, target: SocketAddr) -> Option<ListenAddr> {
        let find = || {
            self.addresses.iter().copied().find(|listener| listener.is_reached_by(target, &mut self.locality))
        };
        *self.reached.entry(target).or_insert_with(find)
    }
}

fn check_endpoints(used: &BackendUse<'_>, listeners: &mut OwnListeners, report: &mut Report<'_>) {
    let BackendUse { deployment, ports } = used;
    let Metadata { id, place, .. } = &deployment.metadata;
    if deployment.lacks_address {
        let message = format!("`{id}` has no `endpoints`, and its name is not a DNS name");
        report.error(place, message, "add `spec.endpoints`");
    }
    let backend = &deployment.backend;
    if !backend.drain.is_empty() && backend.by_name.is_none() && !is_drain_dialled(used) {
        let message = format!("an entry in the `drain` of `{id}` has a port that no rule dials");
        report.error(place, message, "correct the port, or leave it out to drain every port");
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
