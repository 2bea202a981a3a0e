//! A gateway without sockets.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use super::world::HOSTS;
use crate::controller::reload::{Compiled, compile};
use crate::controller::resolve::{History, LoadRefusal, LoadSettings, Resolved, resolve};
use crate::domain::store::ClaimRecord;
use crate::manifest::Options;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Address, Claim, Domain, Hostname, ListenAddr, ObjectId};
use crate::protocol::{AlpnList, Hello};
use crate::route::Table;
use crate::source::files::{OnError, Reader, Snapshot};
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

/// A gateway's state, changed by the steps that [`crate::controller::reload`] takes.
pub struct Served {
    settings: LoadSettings,
    reader: Reader,
    pub history: History,
    pub record: ClaimRecord,
    stats: Arc<Stats>,
    pub upstreams: Upstreams,
    pub table: Table,
    pub domains: Vec<(Domain, Claim)>,
    pub has_skipped: bool,
    /// The warnings and notes of the last load that was served.
    pub diagnostics: Vec<Diagnostic>,
    /// Of the unedited files with routes, how many that load has kept and how many it has lowered again.
    pub kept_and_redone: [usize; 2],
}

/// What becomes of one hello.
#[derive(Debug, PartialEq)]
pub struct Answer {
    pub ingress: ObjectId,
    pub host: &'static str,
    pub route: ObjectId,
    pub endpoints: Vec<SocketAddr>,
    /// The endpoints that it may be sent to.
    pub reachable: Vec<SocketAddr>,
}

/// How many seeds to play.
pub fn seeds(usual: u64) -> u64 {
    std::env::var("SNIGATE_TEST_SEEDS").map_or(usual, |seeds| seeds.parse().unwrap())
}

/// Stands in for a probe.
pub fn demands_certificate(endpoint: &SocketAddr) -> bool {
    endpoint.port().is_multiple_of(2)
}

impl Served {
    /// A process that has only the folder and the stored record.
    pub fn start(folder: &Path, on_error: OnError, record: &ClaimRecord) -> Self {
        let manifests = Options { listen: vec![ListenAddr::Every(443)], ..Options::default() };
        let stats = Arc::new(Stats::default());
        Self {
            reader: Reader::new(folder, manifests.clone(), on_error),
            settings: LoadSettings { manifests, on_error, strict: false, platform_domain: None },
            history: History::default(),
            record: ClaimRecord::from_stored(&record.to_stored()).unwrap(),
            upstreams: Upstreams::new(stats.clone(), Vec::new(), tokio::runtime::Handle::current()),
            stats,
            table: Table::default(),
            domains: Vec::new(),
            has_skipped: false,
            diagnostics: Vec::new(),
            kept_and_redone: [0; 2],
        }
    }

    /// Says whether a table was compiled.
    pub fn reload(&mut self) -> Result<bool, LoadRefusal> {
        let files = self.reader.read();
        let mut resolved = self.resolve_both_ways(&files)?;
        self.kept_and_redone = resolved.history.cache.kept_and_redone(&self.history.cache);
        let compiled = compile(&mut resolved, &self.table, &self.upstreams, &self.stats, 1);
        self.has_skipped = !resolved.skipped.is_empty();
        let is_new = matches!(compiled, Compiled::Table(_));
        match compiled {
            Compiled::Table(table) => self.table = *table,
            Compiled::Endpoints(endpoints) => _ = self.upstreams.set_endpoints(endpoints),
        }
        self.history = resolved.history;
        self.diagnostics = resolved.diagnostics;
        self.record = resolved.record;
        self.domains = resolved.domains;
        self.probe();
        Ok(is_new)
    }

    /// Resolves with the cache, and holds the result to that of resolving without it.
    fn resolve_both_ways(&mut self, files: &Snapshot) -> Result<Resolved, LoadRefusal> {
        let cache = std::mem::take(&mut self.history.cache);
        let afresh = resolve(Some(files), |_| Ok(()), &self.record, &self.history, &self.settings);
        self.history.cache = cache;
        let cached = resolve(Some(files), |_| Ok(()), &self.record, &self.history, &self.settings);
        let [of_cached, of_afresh] = [&cached, &afresh].map(|result| {
            let Resolved { history, endpoints, domains, diagnostics, skipped, .. } =
                result.as_ref().map_err(|refusal| &refusal.0)?;
            let versions = Vec::from_iter(history.versions.values().map(|version| version.digest));
            Ok::<_, &Vec<Diagnostic>>((&history.routing, versions, endpoints, domains, diagnostics, skipped))
        });
        assert_eq!(of_cached, of_afresh);
        cached
    }

    pub fn compile_like(&mut self, other: &Self) {
        let pools = self.upstreams.pools_for(&other.history.routing, other.upstreams.endpoints());
        self.table = self.table.succeeded_by(other.history.routing.clone(), &pools, &self.stats, 1);
        self.domains = other.domains.clone();
        self.probe();
    }

    fn probe(&self) {
        for workload in self.domains.iter().filter_map(|(domain, _)| self.table.workload(&domain.name)) {
            workload.admit(
                workload
                    .endpoints()
                    .into_iter()
                    .map(|target| target.addr)
                    .filter(|addr| demands_certificate(&addr.as_ip().unwrap()))
                    .collect(),
            );
        }
    }

    pub fn answers(&self) -> Vec<Answer> {
        let mut answers = Vec::new();
        for (at, ingress) in self.table.routing.ingresses.iter().enumerate() {
            for (host, alpn) in HOSTS.into_iter().flat_map(|host| [(host, "h2"), (host, "other")]) {
                let hello =
                    Hello { name: Hostname::parse(host).ok(), alpn: AlpnList::from_ids([alpn.as_bytes()]) };
                let (Ok(routed), Ok(choice)) =
                    (self.table.route(at, &hello, None), self.table.indexes[at].lookup(&hello, None))
                else {
                    continue;
                };
                let members = routed.action.target.backends()[0].pool.members.load();
                let endpoints: Vec<_> =
                    members.list.iter().map(|member| member.endpoint.addr.as_ip().unwrap()).collect();
                let is_admitted = |addr: &SocketAddr| {
                    routed.allowlist.as_ref().is_none_or(|list| list.admits(&Address::Ip(*addr)))
                };
                answers.push(Answer {
                    ingress: ingress.id.clone(),
                    host,
                    route: self.table.routing.routes[choice.route].id.clone(),
                    reachable: endpoints.iter().copied().filter(is_admitted).collect(),
                    endpoints,
                });
            }
        }
        answers
    }
}
