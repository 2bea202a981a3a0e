//! Offers the gateway the cluster's configuration, together with that of files if there are any.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use super::lower::{Verdicts, lower};
use super::secrets::Secrets;
use super::{Kubernetes, status};
use crate::dataplane::Gateway;
use crate::domain::Domains;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::Model;
use crate::source::{Loaded, Sink};
use crate::sys::task::locked;

/// Changes that come within this are served together.
const GATHERING: Duration = Duration::from_millis(50);
/// How soon a port that couldn't be had is tried again.
const RETRY: Duration = Duration::from_secs(10);

pub struct Source {
    kubernetes: Kubernetes,
    gateway: Arc<Gateway>,
    domains: Arc<Domains>,
    state: Mutex<State>,
    verdicts: watch::Sender<Arc<Verdicts>>,
    wants_retry: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The last good configuration of the files, with the errors of any that was refused since.
    files: Loaded,
    served: Option<Model>,
}

impl Source {
    /// Waits for the first full sync. It serves nothing until it is offered the files' configuration, or an empty one.
    pub async fn synced(kubernetes: Kubernetes, gateway: Arc<Gateway>, domains: Arc<Domains>) -> Arc<Self> {
        let _ = kubernetes
            .cluster
            .changes
            .wanted
            .subscribe()
            .wait_for(|()| kubernetes.cluster.snapshot().is_some())
            .await;
        Arc::new(Self {
            kubernetes,
            gateway,
            domains,
            state: Mutex::default(),
            verdicts: watch::Sender::default(),
            wants_retry: false.into(),
        })
    }

    /// Follows the cluster from now on, and stands for the Lease.
    pub fn follow(self: Arc<Self>) {
        let Kubernetes { runtime, lease, cluster, .. } = self.kubernetes.clone();
        let (elected, mut on_elected) = watch::channel(());
        runtime.spawn(async move { lease.contend(&elected).await });
        runtime.spawn(status::keep_current(
            self.kubernetes.clone(),
            self.verdicts.subscribe(),
            self.domains.clone(),
        ));
        let (kubernetes, changes) = (self.kubernetes.clone(), cluster.changes.clone());
        runtime.spawn(async move {
            while on_elected.changed().await.is_ok() {
                changes.any.send_replace(());
                let secrets = Secrets(kubernetes.clone());
                tokio::task::spawn_blocking(move || secrets.clear_challenges());
            }
        });
        runtime.spawn(async move {
            let mut wanted = cluster.changes.wanted.subscribe();
            loop {
                wanted.mark_unchanged();
                let source = self.clone();
                let _ =
                    tokio::task::spawn_blocking(move || source.serve(&mut locked(&source.state), None)).await;
                tokio::select! {
                    _ = wanted.changed() => tokio::time::sleep(GATHERING).await,
                    () = tokio::time::sleep(RETRY), if self.wants_retry.load(Relaxed) => {}
                }
            }
        });
    }

    /// Serves the cluster with new `files`, or else with the last good ones.
    fn serve(&self, state: &mut State, files: Option<Loaded>) -> bool {
        let Some(cluster) = self.kubernetes.cluster.snapshot() else { return false };
        let mut loaded = files.clone().unwrap_or_else(|| state.files.clone());
        self.wants_retry.store(false, Relaxed);
        // A port that can't be had fails its listeners alone, and not the whole table.
        let can_listen = |addr| {
            self.gateway
                .can_listen(addr)
                .map_err(|error| format!("can't listen on {addr}: {error}"))
                .inspect_err(|_| self.wants_retry.store(true, Relaxed))
        };
        let verdicts = lower(&cluster, &self.kubernetes.settings, &mut loaded.model, &can_listen);
        if files.is_some() || state.served.as_ref() != Some(&loaded.model) {
            let model = loaded.model.clone();
            if !self.domains.offer(loaded) {
                self.wants_retry.store(true, Relaxed);
                return false;
            }
            state.served = Some(model);
        }
        files.into_iter().for_each(|files| state.files = files);
        self.verdicts.send_replace(Arc::new(verdicts));
        true
    }
}

impl Sink for Source {
    fn offer(&self, mut files: Loaded) -> bool {
        for location in files.domain_locations.values() {
            let error = Diagnostic::error(
                "with `--kubernetes`, Domains are custom resources",
                "apply this manifest to the cluster instead",
            );
            files.diagnostics.push(error.at(location.clone()));
        }
        let state = &mut *locked(&self.state);
        let served =
            if files.has_errors() { self.domains.offer(files) } else { self.serve(state, Some(files)) };
        if !served {
            // The cluster's changes go on being served, and the files stay marked as stale.
            state.files.skipped = self.gateway.config_status().errors.clone();
        }
        served
    }

    fn stalled(&self, reason: Diagnostic) {
        locked(&self.state).files.skipped = vec![reason.clone()];
        self.domains.stalled(reason);
    }
}
