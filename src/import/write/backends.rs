//! Writes a backend as DeploymentConfigs. Servers that differ in weight, role or settings need one each.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::yaml::{Fields, Yaml, list, map, scalar, scalars};
use crate::import::proxy::{Backend, Check, Dialling, Server};
use crate::import::report::{Place, Report};
use crate::model::{Balance, CheckProtocol, Family, ProxyVersion, Role, duration};

pub const API_VERSION: &str = "lowops.manifests.v1";

const MAX_WEIGHT: u64 = 100;

/// A destination is listed again for each 100 of its weight. Past this many in all, the weights are rounded.
const MAX_REPEATS: u64 = 32;

/// The servers of one DeploymentConfig.
pub struct Pool<'a> {
    backend: &'a Backend,
    servers: Vec<&'a Server>,
    drained: Vec<&'a Server>,
}

impl<'a> Pool<'a> {
    pub fn all_of(backend: &'a Backend) -> Vec<Self> {
        // An address that is listed twice gets twice the connections, so each listing goes to another pool.
        let mut listings = HashMap::<_, usize>::default();
        let mut places = HashMap::default();
        let mut pools: Vec<Self> = Vec::new();
        for server in backend.servers.iter().filter(|server| server.role != Role::Drained) {
            let listing = *listings.entry(&server.endpoint).and_modify(|count| *count += 1).or_default();
            let at =
                *places.entry((server.role, server.weight, &server.dialling, listing)).or_insert(pools.len());
            if at == pools.len() {
                pools.push(Self { backend, servers: Vec::new(), drained: Vec::new() });
            }
            pools[at].servers.push(server);
        }
        let drained = backend
            .servers
            .iter()
            .filter(|it| it.role == Role::Drained && listings.insert(&it.endpoint, 0).is_none());
        if let Some(first) = pools.first_mut() {
            first.drained.extend(drained);
        }
        pools
    }

    pub fn fields(&self, report: &Report) -> Fields {
        let Dialling { proxy_protocol, transparent, check, dns } = &self.servers[0].dialling;
        let endpoints = |servers: &mut dyn Iterator<Item = &&Server>| {
            Vec::from_iter(servers.map(|server| scalar(endpoint(server, self.backend.origin.0, report))))
        };
        let mut all = endpoints(&mut self.servers.iter().chain(&self.drained));
        let balance = match self.backend.balance {
            Balance::RoundRobin => None,
            Balance::LeastConnections => Some("leastConnections"),
            Balance::SourceHash => Some("sourceHash"),
        };
        let family = |family| if family == Family::Ipv4 { "ipv4" } else { "ipv6" };
        let fields = [
            ("endpoints", Some(if all.len() == 1 { all.remove(0) } else { list(all) })),
            ("drain", (!self.drained.is_empty()).then(|| list(endpoints(&mut self.drained.iter())))),
            ("balance", balance.map(str::to_owned)),
            ("proxyProtocol", proxy_protocol.map(|version| proxy_version(Some(version)))),
            ("transparent", transparent.then(|| "true".to_owned())),
            (
                "connectTimeout",
                self.backend.connect_timeout.filter(|it| *it != Duration::from_secs(5)).map(duration::format),
            ),
            (
                "nameservers",
                (!dns.nameservers.is_empty()).then(|| {
                    scalars(
                        dns.nameservers
                            .iter()
                            .take(8)
                            .map(|it| if it.port() == 53 { it.ip().to_string() } else { it.to_string() }),
                    )
                }),
            ),
            ("family", dns.family.map(|it| family(it).to_owned())),
            ("healthCheck", check.as_ref().map(|check| map(&check_fields(check, proxy_protocol.is_some())))),
        ];
        present(fields)
    }

    fn role(&self) -> Role {
        self.servers[0].role
    }

    fn weight(&self) -> u64 {
        self.servers.iter().map(|server| u64::from(server.weight)).sum()
    }
}

/// The DeploymentConfigs of an import, each written once.
#[derive(Default)]
pub struct Deployments {
    names: Names,
    destinations: HashMap<Backend, Vec<Fields>>,
    pending: Vec<(String, Place, Fields)>,
}

impl Deployments {
    /// The entries of `destinations` for a backend.
    pub fn destinations(&mut self, backend: &Backend, report: &Report) -> &[Fields] {
        self.destinations.entry(key_of(backend)).or_insert_with(|| {
            let pools = Pool::all_of(backend);
            let mut destinations = Vec::new();
            for role in [Role::Primary, Role::Standby] {
                let rivals: Vec<_> = pools.iter().filter(|pool| pool.role() == role).collect();
                for (pool, weight) in rivals.iter().zip(weights(&rivals, report)) {
                    let wanted = backend
                        .name
                        .as_deref()
                        .unwrap_or(&pool.servers[0].endpoint)
                        .replace("$sni", "by-name");
                    let name = self.names.take(&if role == Role::Standby && rivals.len() < pools.len() {
                        format!("{wanted}-backup")
                    } else {
                        wanted
                    });
                    let shares = (0..weight.div_ceil(MAX_WEIGHT))
                        .map(|done| (weight - done * MAX_WEIGHT).min(MAX_WEIGHT));
                    destinations.extend(shares.map(|share| {
                        present([
                            ("deploymentConfig", Some(scalar(&name))),
                            ("weight", (rivals.len() > 1).then(|| share.to_string())),
                            (
                                "standby",
                                (role == Role::Standby && rivals.len() < pools.len())
                                    .then(|| "true".to_owned()),
                            ),
                        ])
                    }));
                    self.pending.push((name, backend.origin.0, pool.fields(report)));
                }
            }
            destinations
        })
    }

    /// For a backend that a HostMap's line gives this name.
    pub fn declare(&mut self, backend: &Backend, name: String) {
        self.destinations.insert(key_of(backend), vec![vec![("deploymentConfig", scalar(name))]]);
    }

    /// Writes those that haven't been written.
    pub fn write(&mut self, yaml: &mut Yaml<'_>) {
        for (name, place, fields) in self.pending.drain(..) {
            yaml.document(API_VERSION, "DeploymentConfig", vec![("name", scalar(name))], place);
            yaml.fields(2, &fields);
        }
    }
}

/// The idle timeout is a rule's, so it makes no other DeploymentConfig.
fn key_of(backend: &Backend) -> Backend {
    Backend { idle_timeout: Duration::ZERO, ..backend.clone() }
}

/// Gives out names that are plain, and each once.
#[derive(Default)]
pub struct Names {
    taken: HashSet<String>,
    tries: HashMap<String, usize>,
}

impl Names {
    pub fn take(&mut self, wanted: &str) -> String {
        let words = wanted.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
        let mut plain = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        plain.truncate(100);
        if plain.is_empty() {
            plain = "unnamed".to_owned();
        }
        let tries = self.tries.entry(plain.clone()).or_default();
        loop {
            *tries += 1;
            let name = if *tries == 1 { plain.clone() } else { format!("{plain}-{tries}") };
            if self.taken.insert(name.clone()) {
                return name;
            }
        }
    }
}

/// Reports the backends whose balancing is lost once their servers are in several pools. It says whether one may be carried.
pub fn can_balance(backend: &Backend, report: &Report) -> bool {
    let is_split = || Pool::all_of(backend).iter().filter(|pool| pool.role() == Role::Primary).count() > 1;
    match backend.balance {
        Balance::SourceHash if is_split() => {
            let reason =
                "snigate keeps a client with a server only among servers of one weight and the same settings";
            report.block(backend.origin.0, reason, "make the servers alike, and import again");
            return false;
        }
        Balance::LeastConnections if is_split() => {
            let reason = "these servers differ, so snigate draws by their weights, and counts connections only among those that are alike";
            report.note(backend.origin.0, reason, "make the servers alike, for counting among them all");
        }
        _ => {}
    }
    true
}

pub fn proxy_version(version: Option<ProxyVersion>) -> String {
    match version {
        None => "none",
        Some(ProxyVersion::V1) => "v1",
        Some(ProxyVersion::V2) => "v2",
    }
    .to_owned()
}

pub fn present<const N: usize>(fields: [(&'static str, Option<String>); N]) -> Fields {
    fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// The smallest whole numbers in the same proportion.
fn weights(pools: &[&Pool<'_>], report: &Report) -> Vec<u64> {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let divisor = pools.iter().map(|pool| pool.weight()).fold(0, gcd);
    let weights: Vec<_> = pools.iter().map(|pool| pool.weight() / divisor).collect();
    let total: u64 = weights.iter().sum();
    if total <= MAX_REPEATS * MAX_WEIGHT || weights.iter().all(|weight| *weight <= MAX_WEIGHT) {
        return weights;
    }
    let reason = "these weights are rounded to shares of 3,200";
    report.note(pools[0].backend.origin.0, reason, "nothing, unless a server must get less than that");
    weights.iter().map(|weight| (weight * MAX_REPEATS * MAX_WEIGHT / total).max(1)).collect()
}

/// snigate dials no abstract socket, so the listener that stays in HAProxy has to move to a path.
fn endpoint(server: &Server, place: Place, report: &Report) -> String {
    let Some(name) = server.endpoint.strip_prefix("abns@") else { return server.endpoint.clone() };
    let name =
        String::from_iter(name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(64));
    let path = format!("/run/haproxy/{name}.sock");
    let help = format!(
        "add `{path}` to the `bind` that has this `abns@` address, and let snigate's user write to it"
    );
    report.leave(
        place,
        format!("snigate doesn't dial abstract sockets, so this backend leads to `{path}`"),
        help,
    );
    format!("unix:{path}")
}

fn check_fields(check: &Check, has_proxy_protocol: bool) -> Fields {
    let protocol = match check.protocol {
        CheckProtocol::Tcp => None,
        CheckProtocol::Tls => Some("tls"),
        CheckProtocol::Http => Some("http"),
        CheckProtocol::Https => Some("https"),
    };
    let unless = |value: u32, default| (value != default).then(|| value.to_string());
    present([
        ("protocol", protocol.map(str::to_owned)),
        ("port", check.port.map(|port| port.to_string())),
        ("path", check.path.as_ref().map(scalar)),
        ("expect", check.expect.as_ref().map(scalar)),
        ("serverName", check.server_name.as_ref().map(scalar)),
        ("interval", Some(duration::format(check.interval))),
        ("timeout", check.timeout.filter(|it| *it != Duration::from_secs(2)).map(duration::format)),
        ("healthyThreshold", unless(check.rise, 2)),
        ("unhealthyThreshold", unless(check.fall, 3)),
        ("proxyProtocol", (has_proxy_protocol && !check.sends_proxy_header).then(|| "false".to_owned())),
    ])
}
