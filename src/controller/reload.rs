//! The controller's thread. It waits for news from the sources, and takes each reload through resolve, compile and
//! apply. A reload is served whole or not at all.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::gateway::Gateway;
use super::ledger::Ledger;
use super::resolve::{History, LoadRefusal, LoadSettings, Resolved, resolve, still_open};
use super::status::Served;
use crate::dataplane::handover::ServedFiles;
use crate::dataplane::{Plan, Retired};
use crate::domain::store::ClaimRecord;
use crate::manifest::Compressed;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Declared, Endpoints, Routing};
use crate::route::Table;
use crate::source::files::{Follower, News, Reader, Snapshot};
use crate::source::kubernetes::{Kubernetes, Verdicts};
use crate::source::{ClusterChange, ClusterSettings};
use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::Stats;
use crate::upstream::{Upstreams, own_addresses};

/// How soon a record that couldn't be saved is tried again.
const SAVE_RETRY: Duration = Duration::from_secs(1);
/// How soon the cluster's configuration is tried again, if a port or all of it was refused.
const CLUSTER_RETRY: Duration = Duration::from_secs(10);

pub struct Sources {
    pub files: Option<Reader>,
    /// What an upgrade's old process was serving.
    pub inherited: ServedFiles,
    pub cluster: Option<Kubernetes>,
    pub ledger: Ledger,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the first configuration is refused")]
    Refused(Vec<Diagnostic>),
    #[error(transparent)]
    Thread(#[from] io::Error),
}

pub struct Handle(Arc<Mutex<FileContents>>);

type FileContents = Vec<(Arc<Path>, Compressed)>;

impl Handle {
    pub fn served_files(&self) -> ServedFiles {
        locked(&self.0).iter().map(|(path, bytes)| (path.clone(), bytes.to_vec().into())).collect()
    }
}

enum SourceEvent {
    Files(News),
    Cluster(ClusterChange),
}

/// Returns once the first configuration is served, and follows the sources from then on.
pub async fn start(
    gateway: Arc<Gateway>,
    sources: Sources,
    settings: LoadSettings,
) -> Result<Handle, StartError> {
    let Sources { mut files, inherited, cluster, ledger } = sources;
    if let Some(cluster) = &cluster {
        let _ = gateway.cluster.set(cluster.clone());
        cluster.synced().await;
    }
    let (send, events) = mpsc::channel();
    let served_files = Arc::<Mutex<_>>::default();
    let mut controller = Controller {
        gateway: gateway.clone(),
        settings,
        ledger,
        history: History::default(),
        inherited: inherited.iter().map(|(path, _)| path.clone()).collect(),
        file_errors: Vec::new(),
        retry_at: None,
        served_files: served_files.clone(),
    };
    let (started, start) = oneshot::channel();
    let tell = send.clone();
    std::thread::Builder::new().name("reload".to_owned()).spawn(move || {
        if let Some(reader) = files.as_mut().filter(|_| !inherited.is_empty()) {
            controller.inherit(&reader.inherit(inherited));
        }
        let follow = |reader| Follower::spawn(reader, move |news| drop(tell.send(SourceEvent::Files(news))));
        let mut snapshot = None;
        let first = files.map(follow).transpose().map_err(StartError::from).and_then(|files| {
            snapshot = controller.serve_first(&events, files.is_some())?;
            Ok(files)
        });
        let is_serving = first.is_ok();
        if started.send(first).is_ok() && is_serving {
            controller.run(&events, snapshot);
        }
    })?;
    gateway.follow_files(start.await.map_err(io::Error::other)??);
    if let Some(cluster) = cluster {
        cluster.follow(gateway.domains.clone(), move |change| drop(send.send(SourceEvent::Cluster(change))));
    }
    Ok(Handle(served_files))
}

/// What a reload would serve from the cluster as it is, for `check` and `explain`. What would be said in objects'
/// status is among its warnings. Ports and privileges are taken to be there.
pub fn preview_cluster(
    cluster: ClusterSettings,
    files: Option<&Snapshot>,
    settings: &LoadSettings,
) -> Result<Resolved, LoadRefusal> {
    let cluster = ClusterSettings { can_dial_transparently: true, strict: settings.strict, ..cluster };
    let cluster =
        Kubernetes::read_once(cluster).map_err(|error| Diagnostic::error(error.to_string(), error.help()))?;
    let mut verdicts = None;
    let declare = |declared: &mut Declared| {
        verdicts = cluster.declare(declared, &|_| Ok(()));
        Ok(())
    };
    let mut resolved = resolve(files, declare, &ClaimRecord::default(), &History::default(), settings)?;
    if let Some(verdicts) = &mut verdicts {
        verdicts.settle(&resolved.history.routing);
        resolved.diagnostics.extend(verdicts.warnings());
    }
    Ok(resolved)
}

struct Controller {
    gateway: Arc<Gateway>,
    settings: LoadSettings,
    ledger: Ledger,
    history: History,
    /// Until the first load: the files that an upgrade's old process was serving.
    inherited: Vec<Arc<Path>>,
    /// Why the latest files aren't the ones being served.
    file_errors: Vec<Diagnostic>,
    /// When to reload the cluster without its having changed.
    retry_at: Option<Instant>,
    served_files: Arc<Mutex<FileContents>>,
}

/// A reload that is being served.
struct Applied {
    /// False if it left the table, the endpoints and the Domains as they were.
    has_changed: bool,
    diagnostics: Vec<Diagnostic>,
    skipped: Vec<Diagnostic>,
    /// Freeing a large table takes a while, so it can wait until the reload has been told of.
    retired: Option<Retired>,
    replaced: Arc<Served>,
}

impl Controller {
    /// Judges the first load as a reload of what the old process was serving.
    fn inherit(&mut self, files: &Snapshot) {
        let settings = LoadSettings { strict: false, ..self.settings.clone() };
        if let Ok(resolved) = resolve(Some(files), |_| Ok(()), self.ledger.read(), &self.history, &settings) {
            self.history = History { load: 0, ..resolved.history };
        }
    }

    /// Gives the files that it has served.
    fn serve_first(
        &mut self,
        events: &Receiver<SourceEvent>,
        has_files: bool,
    ) -> Result<Option<Snapshot>, StartError> {
        let mut files = None;
        while has_files && files.is_none() {
            match events.recv().map_err(io::Error::other)? {
                SourceEvent::Files(News::Changed(snapshot)) => files = Some(snapshot),
                SourceEvent::Files(News::Stalled(reason)) => self.gateway.config.stalled(*reason),
                SourceEvent::Files(News::CaughtUp(_)) | SourceEvent::Cluster(_) => {}
            }
        }
        let applied = self.reload(files.as_ref()).map_err(|why| why.into_causes(self.settings.strict));
        self.announce(applied.map_err(StartError::Refused)?);
        Ok(files)
    }

    /// `files` is the last snapshot that was served.
    fn run(&mut self, events: &Receiver<SourceEvent>, mut files: Option<Snapshot>) {
        loop {
            let save_in = self.ledger.is_unsaved.then_some(SAVE_RETRY);
            let retry_in = self.retry_at.map(|at| at.saturating_duration_since(Instant::now()));
            let timeout = save_in.into_iter().chain(retry_in).min().unwrap_or(Duration::MAX);
            let first = match events.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            // Only the latest news of the files matters: a snapshot, or why there is none.
            let mut news: Option<Result<Snapshot, Box<Diagnostic>>> = None;
            let mut cluster_is_due = self.retry_at.take_if(|at| *at <= Instant::now()).is_some();
            let mut waiters = Vec::new();
            for event in first.into_iter().chain(events.try_iter()) {
                match event {
                    SourceEvent::Files(News::CaughtUp(more)) => waiters.extend(more),
                    SourceEvent::Files(News::Changed(mut latest)) => {
                        latest.is_forced |= matches!(&news, Some(Ok(earlier)) if earlier.is_forced);
                        news = Some(Ok(latest));
                    }
                    SourceEvent::Files(News::Stalled(reason)) => news = Some(Err(reason)),
                    SourceEvent::Cluster(ClusterChange::Routing) => cluster_is_due = true,
                    SourceEvent::Cluster(ClusterChange::Endpoints) => {}
                }
            }
            self.reload_endpoints();
            let has_files = matches!(news, Some(Ok(_)));
            let is_reloading = news.is_some() || cluster_is_due;
            match news {
                Some(Ok(snapshot)) => self.on_files(snapshot, &mut files),
                Some(Err(reason)) => {
                    self.file_errors = vec![Diagnostic::clone(&reason)];
                    self.gateway.config.stalled(*reason);
                }
                None => {}
            }
            if cluster_is_due {
                self.on_cluster(files.as_ref());
            }
            self.ledger.save();
            for waiter in waiters {
                let _ = waiter.send(());
            }
            // This walks every route, so nobody waits for it.
            if is_reloading {
                self.gateway.remember_served();
            }
            if has_files {
                sys::return_free_memory();
            }
        }
    }

    fn on_files(&mut self, snapshot: Snapshot, served: &mut Option<Snapshot>) {
        match self.reload(Some(&snapshot)) {
            Ok(mut applied) => {
                applied.skipped = self.after_still_open(&snapshot, applied.skipped);
                *served = Some(snapshot);
                self.file_errors.clear();
                self.announce(applied);
            }
            Err(refusal) => {
                self.file_errors =
                    self.after_still_open(&snapshot, refusal.into_causes(self.settings.strict));
                self.gateway.config.refused(self.file_errors.clone());
            }
        }
    }

    /// The cluster's changes are served with the last good files, which stay marked as stale if they are.
    fn on_cluster(&mut self, files: Option<&Snapshot>) {
        match self.reload(files) {
            Ok(mut applied) => {
                if !self.file_errors.is_empty() {
                    applied.skipped = self.file_errors.clone();
                }
                if applied.has_changed || self.gateway.config.get().errors != applied.skipped {
                    self.announce(applied);
                }
            }
            Err(refusal) => {
                self.gateway.config.refused(refusal.into_causes(self.settings.strict));
                self.retry_at = Some(Instant::now() + CLUSTER_RETRY);
            }
        }
    }

    /// Serves what EndpointSlices say now, and leaves all else as it is.
    fn reload_endpoints(&self) {
        let Gateway { upstreams, config, cluster, .. } = &*self.gateway;
        let Served { routing, endpoints, domains } = &*config.served();
        if let Some(endpoints) = cluster.get().and_then(|cluster| cluster.new_endpoints(endpoints)) {
            let endpoints = Arc::new(endpoints);
            upstreams.set_endpoints(endpoints.clone());
            config.serve_endpoints(Served { routing: routing.clone(), endpoints, domains: domains.clone() });
        }
    }

    fn reload(&mut self, files: Option<&Snapshot>) -> Result<Applied, LoadRefusal> {
        let gateway = self.gateway.clone();
        let Gateway { dataplane, upstreams, stats, cluster, .. } = &*gateway;

        let lacks_port = Cell::new(false);
        let (mut resolved, verdicts) = self.resolve(files, &lacks_port)?;
        require_inherited(&std::mem::take(&mut self.inherited), &resolved)?;
        require_privileges(&resolved.history.routing)?;
        // Binding and recording are the last steps that can fail, so they come before anything changes.
        let listeners = dataplane.bind(&resolved.history.routing.ingresses)?;
        // A host is on record as enforced before it is served, so that no crash can forget it.
        let has_domains = resolved.history.versions.values().any(|version| !version.file.domains.is_empty());
        self.ledger.commit(std::mem::take(&mut resolved.record), has_domains)?;
        let compiled = compile(&mut resolved, &dataplane.table(), upstreams, stats, dataplane.workers());
        let applied = self.apply(resolved, compiled, listeners);

        if let (Some(cluster), Some(mut verdicts)) = (cluster.get(), verdicts) {
            verdicts.settle(&self.history.routing);
            cluster.publish(verdicts);
        }
        self.retry_at = lacks_port.get().then(|| Instant::now() + CLUSTER_RETRY);
        Ok(applied)
    }

    fn resolve(
        &mut self,
        files: Option<&Snapshot>,
        lacks_port: &Cell<bool>,
    ) -> Result<(Resolved, Option<Verdicts>), LoadRefusal> {
        let Gateway { dataplane, cluster, .. } = &*self.gateway;
        let mut verdicts = None;
        let add_cluster = |declared: &mut Declared| {
            let Some(cluster) = cluster.get() else { return Ok(()) };
            if !declared.domains.is_empty() {
                return Err(domains_in_files(files));
            }
            // A port that can't be had fails its listeners alone, and not the whole table.
            let can_listen = |listener| dataplane.can_listen(listener).inspect_err(|_| lacks_port.set(true));
            let unlisted = || LoadRefusal::new("the cluster hasn't been read whole", "check the API server");
            verdicts = Some(cluster.declare(declared, &can_listen).ok_or_else(unlisted)?);
            Ok(())
        };
        let resolved = resolve(files, add_cluster, self.ledger.read(), &self.history, &self.settings)?;
        Ok((resolved, verdicts))
    }

    fn apply(&mut self, resolved: Resolved, compiled: Compiled, listeners: Plan) -> Applied {
        let Resolved { history, endpoints, domains, diagnostics, skipped, .. } = resolved;
        let Gateway { dataplane, upstreams, config, .. } = &*self.gateway;
        let (retired, has_changed) = match compiled {
            Compiled::Table(table) => (Some(dataplane.serve(*table)), true),
            Compiled::Endpoints(endpoints) => {
                (None, upstreams.set_endpoints(endpoints) || domains != config.served().domains)
            }
        };
        dataplane.listen(listeners);
        let table = dataplane.table();
        self.gateway.domains.assign(&domains, |domain| table.workload(domain));
        let replaced = config.serve(Served { routing: table.routing.clone(), endpoints, domains });
        self.history = history;
        Applied { has_changed, diagnostics, skipped, retired, replaced }
    }

    /// Puts first which names stay open because of `errors`.
    fn after_still_open(&self, files: &Snapshot, mut errors: Vec<Diagnostic>) -> Vec<Diagnostic> {
        if !errors.is_empty() {
            errors.splice(..0, still_open(files, &self.history, &self.settings.manifests));
        }
        errors
    }

    fn announce(&self, Applied { diagnostics, skipped, retired, replaced, .. }: Applied) {
        let served = self.history.versions.iter().map(|(path, file)| (path.clone(), file.bytes.clone()));
        *locked(&self.served_files) = served.collect();
        self.gateway.config.loaded(diagnostics, skipped);
        self.gateway.config.log_changes(replaced);
        drop(retired);
        self.gateway.stats.prune();
    }
}

/// A stricter version may skip a file that the old process serves, and the upgrade would then close that file's names.
fn require_inherited(inherited: &[Arc<Path>], resolved: &Resolved) -> Result<(), LoadRefusal> {
    let History { versions, gaps, .. } = &resolved.history;
    let is_skipped = |path: &Path| path.ancestors().any(|path| gaps.contains_key(path));
    let lost = inherited.iter().filter(|path| !versions.contains_key(*path) && is_skipped(path));
    let message = "the running gateway serves this file, and this version would leave it out";
    let error = Diagnostic::error(message, "fix its errors or delete it, and upgrade again");
    let errors = Vec::from_iter(lost.map(|path| error.clone().in_file(path)));
    if errors.is_empty() { Ok(()) } else { Err(LoadRefusal([errors, resolved.skipped.clone()].concat())) }
}

fn require_privileges(routing: &Routing) -> Result<(), LoadRefusal> {
    let special = routing.destinations().filter(|to| to.backend.by_name.is_some() || to.backend.transparent);
    let special = Vec::from_iter(special);
    if let Some(to) = special.iter().find(|to| to.backend.by_name.is_some()) {
        own_addresses().map_err(|error| {
            let id = &to.backend.id;
            let message = format!("`{id}` is dialled by name, and this process can't list the machine's own addresses to keep clients from them: {error}");
            LoadRefusal::new(message, "allow it netlink sockets: under systemd, add AF_NETLINK to `RestrictAddressFamilies`, and restart")
        })?;
    }
    let Some(to) = special.iter().find(|to| to.backend.transparent) else { return Ok(()) };
    sys::check_transparency().map_err(|error| {
        let id = &to.backend.id;
        let message = format!(
            "`{id}` is `transparent`, and this process may not dial from a client's address: {error}"
        );
        LoadRefusal::new(message, "that needs Linux and the capability CAP_NET_ADMIN")
    })
}

fn domains_in_files(files: Option<&Snapshot>) -> LoadRefusal {
    let versions = files.iter().flat_map(|snapshot| snapshot.files.values());
    let domains = versions.flat_map(|version| &version.file.domains);
    let help = "apply this manifest to the cluster instead";
    let error = Diagnostic::error("with `--kubernetes`, Domains are custom resources", help);
    let errors = Vec::from_iter(domains.map(|domain| error.clone().at(domain.metadata.place.locate())));
    LoadRefusal(if errors.is_empty() { vec![error] } else { errors })
}

/// The least that has to change.
pub enum Compiled {
    Table(Box<Table>),
    /// The table being served stays, and its pools get these.
    Endpoints(Arc<Endpoints>),
}

pub fn compile(
    resolved: &mut Resolved,
    served: &Table,
    upstreams: &Upstreams,
    stats: &Stats,
    workers: usize,
) -> Compiled {
    let routing = &mut resolved.history.routing;
    let endpoints = resolved.endpoints.clone();
    if *routing == served.routing {
        // One copy is enough.
        *routing = served.routing.clone();
        return Compiled::Endpoints(endpoints);
    }
    let pools = upstreams.pools_for(routing, endpoints);
    Compiled::Table(Box::new(served.succeeded_by(routing.clone(), &pools, stats, workers)))
}
