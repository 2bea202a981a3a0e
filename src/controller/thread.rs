//! The controller's thread: it waits for news from the sources, reloads, and says how that went.

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::gateway::Gateway;
use super::ledger::Ledger;
use super::reload::{Applied, Controller};
use super::resolve::{History, Refusal, Settings, resolve, still_open};
use crate::dataplane::handover::ServedFiles;
use crate::manifest::diagnostic::Diagnostic;
use crate::source::ClusterChange;
use crate::source::files::{Follower, News, Reader, Snapshot};
use crate::source::kubernetes::Kubernetes;
use crate::sys;
use crate::sys::task::locked;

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

pub struct Handle {
    served_files: Arc<Mutex<ServedFiles>>,
}

impl Handle {
    pub fn served_files(&self) -> ServedFiles {
        locked(&self.served_files).clone()
    }
}

enum Event {
    Files(News),
    Cluster(ClusterChange),
}

/// Returns once the first configuration is served, and follows the sources from then on.
pub async fn start(
    gateway: Arc<Gateway>,
    sources: Sources,
    settings: Settings,
) -> Result<Handle, StartError> {
    let Sources { mut files, inherited, cluster, ledger } = sources;
    if let Some(cluster) = &cluster {
        let _ = gateway.cluster.set(cluster.clone());
        cluster.synced().await;
    }
    let (send, events) = mpsc::channel();
    let domains = gateway.domains.clone();
    let served_files = Arc::<Mutex<_>>::default();
    let controller = Controller {
        gateway: gateway.clone(),
        settings,
        cluster: cluster.clone(),
        ledger,
        history: History::default(),
        lacks_port: false.into(),
    };
    let mut thread = Thread {
        controller,
        events,
        files: None,
        file_errors: Vec::new(),
        retry_at: None,
        served_files: served_files.clone(),
    };
    let (started, start) = oneshot::channel();
    let tell = send.clone();
    std::thread::Builder::new().name("reload".to_owned()).spawn(move || {
        if let Some(reader) = files.as_mut().filter(|_| !inherited.is_empty()) {
            thread.inherit(&reader.inherit(inherited));
        }
        let follow = |reader| Follower::spawn(reader, move |news| drop(tell.send(Event::Files(news))));
        let first = files.map(follow).transpose().map_err(StartError::from).and_then(|files| {
            thread.serve_first(files.is_some())?;
            Ok(files)
        });
        let is_serving = first.is_ok();
        if started.send(first).is_ok() && is_serving {
            thread.run();
        }
    })?;
    gateway.follow_files(start.await.map_err(io::Error::other)??);
    if let Some(cluster) = cluster {
        cluster.follow(domains, move |change| drop(send.send(Event::Cluster(change))));
    }
    Ok(Handle { served_files })
}

struct Thread {
    controller: Controller,
    events: Receiver<Event>,
    /// The last snapshot that was served, and why a later one isn't.
    files: Option<Snapshot>,
    file_errors: Vec<Diagnostic>,
    /// When to reload the cluster without its having changed.
    retry_at: Option<Instant>,
    served_files: Arc<Mutex<ServedFiles>>,
}

impl Thread {
    /// Judges the first load as a reload of what the old process was serving.
    fn inherit(&mut self, files: &Snapshot) {
        let Controller { ledger, history, settings, .. } = &mut self.controller;
        let settings = Settings { strict: false, ..settings.clone() };
        if let Ok(resolved) = resolve(Some(files), |_| Ok(()), ledger.read(), history, &settings) {
            *history = History { load: 0, ..resolved.history };
        }
    }

    fn serve_first(&mut self, has_files: bool) -> Result<(), StartError> {
        while has_files && self.files.is_none() {
            match self.events.recv().map_err(io::Error::other)? {
                Event::Files(News::Changed(snapshot)) => self.files = Some(snapshot),
                Event::Files(News::Stalled(reason)) => self.controller.gateway.config.stalled(*reason),
                Event::Files(News::CaughtUp(_)) | Event::Cluster(_) => {}
            }
        }
        let applied = self.controller.reload(self.files.as_ref());
        self.announce(applied.map_err(|refusal| StartError::Refused(self.causes(refusal)))?);
        Ok(())
    }

    fn run(&mut self) {
        loop {
            let save_in = self.controller.ledger.is_unsaved().then_some(SAVE_RETRY);
            let retry_in = self.retry_at.map(|at| at.saturating_duration_since(Instant::now()));
            let first = match self
                .events
                .recv_timeout(save_in.into_iter().chain(retry_in).min().unwrap_or(Duration::MAX))
            {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            // Only the latest news of the files matters.
            let mut news = None;
            let mut cluster_is_due = self.retry_at.take_if(|at| *at <= Instant::now()).is_some();
            let mut waiters = Vec::new();
            for event in first.into_iter().chain(self.events.try_iter()) {
                match event {
                    Event::Files(News::CaughtUp(more)) => waiters.extend(more),
                    Event::Files(News::Changed(mut latest)) => {
                        latest.is_forced |=
                            matches!(&news, Some(News::Changed(earlier)) if earlier.is_forced);
                        news = Some(News::Changed(latest));
                    }
                    Event::Files(latest) => news = Some(latest),
                    Event::Cluster(ClusterChange::Routing) => cluster_is_due = true,
                    Event::Cluster(ClusterChange::Endpoints) => {}
                }
            }
            if let Some(replaced) = self.controller.reload_endpoints() {
                self.controller.gateway.config.endpoints_changed(replaced);
            }
            let is_reloading = news.is_some() || cluster_is_due;
            if let Some(news) = news {
                self.on_files(news);
            }
            if cluster_is_due {
                self.on_cluster();
            }
            self.controller.ledger.save();
            for waiter in waiters {
                let _ = waiter.send(());
            }
            // This walks every route, so nobody waits for it.
            if is_reloading {
                self.controller.gateway.remember_served();
            }
        }
    }

    fn on_files(&mut self, news: News) {
        let snapshot = match news {
            News::Changed(snapshot) => snapshot,
            News::CaughtUp(_) => return,
            News::Stalled(reason) => {
                self.file_errors = vec![Diagnostic::clone(&reason)];
                return self.controller.gateway.config.stalled(*reason);
            }
        };
        match self.controller.reload(Some(&snapshot)) {
            Ok(mut applied) => {
                applied.skipped = self.after_still_open(&snapshot, applied.skipped);
                self.files = Some(snapshot);
                self.file_errors.clear();
                self.announce(applied);
            }
            Err(refusal) => {
                self.file_errors = self.after_still_open(&snapshot, self.causes(refusal));
                self.controller.gateway.config.refused(self.file_errors.clone());
            }
        }
        sys::return_free_memory();
    }

    /// The cluster's changes are served with the last good files, which stay marked as stale if they are.
    fn on_cluster(&mut self) {
        match self.controller.reload(self.files.as_ref()) {
            Ok(mut applied)
                if applied.has_changed
                    || self.controller.gateway.config.get().errors != self.errors_with(&applied) =>
            {
                applied.skipped = self.errors_with(&applied);
                self.announce(applied);
            }
            Ok(_) => self.schedule_retry(self.controller.lacks_port.get()),
            Err(refusal) => {
                self.controller.gateway.config.refused(self.causes(refusal));
                self.schedule_retry(true);
            }
        }
    }

    /// Puts first which names stay open because of `errors`.
    fn after_still_open(&self, files: &Snapshot, mut errors: Vec<Diagnostic>) -> Vec<Diagnostic> {
        if !errors.is_empty() {
            errors.splice(
                ..0,
                still_open(files, &self.controller.history, &self.controller.settings.manifests),
            );
        }
        errors
    }

    fn errors_with(&self, applied: &Applied) -> Vec<Diagnostic> {
        if self.file_errors.is_empty() { applied.skipped.clone() } else { self.file_errors.clone() }
    }

    fn announce(&mut self, Applied { routes, diagnostics, skipped, retired, replaced, .. }: Applied) {
        let Controller { gateway, history, lacks_port, .. } = &self.controller;
        let served = history.versions.iter().map(|(path, version)| (path.clone(), version.bytes.clone()));
        *locked(&self.served_files) = served.collect();
        gateway.config.loaded(routes, diagnostics, skipped);
        gateway.config.log_changes(replaced);
        drop(retired);
        gateway.stats.prune();
        self.schedule_retry(lacks_port.get());
    }

    fn schedule_retry(&mut self, is_wanted: bool) {
        self.retry_at = is_wanted.then(|| Instant::now() + CLUSTER_RETRY);
    }

    fn causes(&self, refusal: Refusal) -> Vec<Diagnostic> {
        refusal.into_causes(self.controller.settings.strict)
    }
}
