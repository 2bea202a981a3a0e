//! All Domains: stands between a source and the gateway, and runs a keeper for each.

mod resync;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::resync::{notice_changes, watch_over};
use super::controller::{Assignment, DomainController, Shared};
use super::mapping::Claim;
use super::observe::Observer;
use super::reconcile::reconcile;
use super::status::{Report, Status};
use super::store::{Claims, StateFolder, Store};
use super::{Settings, settle};
use crate::dataplane::Gateway;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::hostname::Hostname;
use crate::model::{Domain, ObjectName};
use crate::source::{Loaded, Sink};
use crate::sys::task::{Task, locked};

pub struct Domains {
    gateway: Arc<Gateway>,
    shared: Arc<Shared>,
    /// With files, where it is on record who has which host.
    folder: Option<Arc<StateFolder>>,
    state: Arc<Mutex<State>>,
    /// Started for the first Domain: with none, nothing of this runs.
    runtime: OnceLock<Option<Handle>>,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<ObjectName, Entry>,
    /// `None` until they have been read.
    claims: Option<Claims>,
    claims_unsaved: bool,
}

struct Entry {
    assignment: watch::Sender<Assignment>,
    status: watch::Receiver<Status>,
    /// Digests of its endpoints and of its slots, when last looked at.
    seen: [u64; 2],
    _keeper: Task,
}

impl Domains {
    pub fn new(
        gateway: Arc<Gateway>,
        settings: Settings,
        store: Arc<dyn Store>,
        folder: Option<Arc<StateFolder>>,
    ) -> Self {
        let shared = Arc::new(Shared::new(Observer::new(settings, store)));
        Self { gateway, shared, folder, state: Arc::default(), runtime: OnceLock::new() }
    }

    pub fn reports(&self) -> Vec<Report> {
        let report = |(name, entry): (&ObjectName, &Entry)| Report {
            metadata: name.clone(),
            host: entry.assignment.borrow().domain.host.clone(),
            status: entry.status.borrow().clone(),
        };
        locked(&self.state).entries.iter().map(report).collect()
    }

    /// Signals whenever [`Self::reports`] would give something else.
    #[cfg(feature = "kubernetes")]
    pub fn changes(&self) -> watch::Receiver<()> {
        self.shared.changes.subscribe()
    }

    pub fn store(&self) -> &dyn Store {
        &*self.shared.observer.store
    }

    /// Whether a Domain or a route that anyone may reach names the host.
    pub fn knows(&self, host: &Hostname) -> bool {
        let table = self.gateway.table();
        table
            .ingresses
            .iter()
            .zip(&table.indexes)
            .any(|(ingress, index)| ingress.settings.allow.is_none() && index.names(host))
    }

    fn assign(&self, settled: Vec<(Domain, Claim)>) {
        let (table, state) = (self.gateway.table(), &mut *locked(&self.state));
        let claims = settled
            .iter()
            .filter(|(_, claim)| claim.has_host())
            .map(|(domain, _)| (domain.host.to_string(), domain.name.to_string()));
        let claims: Claims = claims.collect();
        if let Some(recorded) = state.claims.as_mut().filter(|recorded| **recorded != claims) {
            (*recorded, state.claims_unsaved) = (claims, true);
        }
        let mut old = std::mem::take(&mut state.entries);
        for (domain, claim) in settled {
            let Some(runtime) = self.runtime.get_or_init(|| self.start()) else { return };
            let name = domain.name.clone();
            let assignment =
                Assignment { workload: table.workloads.get(&name).cloned(), domain: Arc::new(domain), claim };
            let entry = match old.remove(&name) {
                Some(entry) => {
                    entry.assignment.send_if_modified(|known| {
                        let gist = |known: &Assignment| {
                            (
                                known.domain.host.clone(),
                                known.domain.strategy,
                                known.domain.renew_before,
                                known.domain.mtls,
                            )
                        };
                        let differs = gist(known) != gist(&assignment) || known.claim != assignment.claim;
                        *known = assignment;
                        differs
                    });
                    entry
                }
                None => {
                    let (publish, status) = watch::channel(
                        reconcile(&assignment.domain, &assignment.claim, None, Timestamp::now()).status,
                    );
                    let (assignment, told) = watch::channel(assignment);
                    Entry {
                        assignment,
                        status,
                        seen: [0; 2],
                        _keeper: runtime
                            .spawn(DomainController::new(self.shared.clone(), told, publish).run())
                            .into(),
                    }
                }
            };
            state.entries.insert(name, entry);
        }
        notice_changes(state, &self.shared.observer, 0..0, 0);
        self.shared.changes.send_replace(());
    }

    fn start(&self) -> Option<Handle> {
        let (state, shared, folder) = (self.state.clone(), self.shared.clone(), self.folder.clone());
        let start = || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().thread_name("domains").build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new()
                .name("domains".to_owned())
                .spawn(move || runtime.block_on(watch_over(state, shared, folder)))?;
            Ok(handle)
        };
        start()
            .inspect_err(|error: &std::io::Error| tracing::error!(%error, "can't start the work on Domains"))
            .ok()
    }
}

impl Sink for Domains {
    fn offer(&self, mut loaded: Loaded) -> bool {
        let mut state = locked(&self.state);
        if let (None, Some(folder), false) = (&state.claims, &self.folder, loaded.model.domains.is_empty()) {
            let unreadable =
                |error: &std::io::Error| tracing::warn!(%error, "can't read which Domain has which host");
            state.claims = Some(folder.claims().inspect_err(unreadable).unwrap_or_default());
        }
        let settled = settle(&mut loaded, &self.shared.observer.settings, state.claims.as_ref());
        drop(state);
        let served = self.gateway.offer(loaded);
        if served {
            self.assign(settled);
        }
        served
    }

    fn stalled(&self, reason: Diagnostic) {
        self.gateway.stalled(reason);
    }
}
