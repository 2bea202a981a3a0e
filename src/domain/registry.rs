//! All Domains: stands between a source and the gateway, and runs a keeper for each.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::Settings;
use super::keeper::{Assignment, Keeper, Shared};
use super::mapping::{self, Claim};
use super::observe::Observer;
use super::reconcile::{Pair, reconcile};
use super::status::{Report, Status};
use super::store::{Claims, Slot, StateFolder, Store};
use crate::gateway::Gateway;
use crate::hostname::Hostname;
use crate::manifest::Diagnostic;
use crate::model::{Domain, ObjectName};
use crate::source::{Loaded, Sink};
use crate::task::{Task, locked};
use crate::telemetry::log::throttled;

/// How often endpoints are compared with those that the keepers know.
const TICK: Duration = Duration::from_secs(1);
/// Each tick looks at the stamps of this many Domains' slots, in turn, which bounds its cost.
const STAMPS_PER_TICK: usize = 100;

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
                        _keeper: runtime.spawn(Keeper::new(self.shared.clone(), told, publish).run()).into(),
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

/// Adds the Domains' routes to a configuration, and a warning for each Domain that gets none.
pub fn settle(loaded: &mut Loaded, settings: &Settings, claims: Option<&Claims>) -> Vec<(Domain, Claim)> {
    if loaded.has_errors() {
        return Vec::new();
    }
    for domain in &mut loaded.model.domains {
        domain.on_record |= claims
            .and_then(|claims| claims.get(domain.host.as_str()))
            .is_some_and(|holder| *holder == domain.name.to_string());
    }
    let settled = mapping::apply(&mut loaded.model, settings);
    for (domain, claim) in &settled {
        let (phase, why) = match claim {
            Claim::Mapped { .. } => continue,
            Claim::Waiting { why, .. } => ("Pending", why),
            Claim::Refused { why, .. } => ("Failed", why),
        };
        let (cause, mend) = why.rsplit_once("; ").unwrap_or((why, "see its status"));
        let warning = Diagnostic::warning(format!("the Domain {} is {phase}: {cause}", domain.name), mend);
        loaded
            .diagnostics
            .push(Diagnostic { location: loaded.domain_locations.get(&domain.name).cloned(), ..warning });
    }
    settled
}

/// Wakes the keepers whose endpoints or slots have changed, and saves the claims.
async fn watch_over(state: Arc<Mutex<State>>, shared: Arc<Shared>, folder: Option<Arc<StateFolder>>) {
    let (observer, mut next) = (&shared.observer, 0);
    loop {
        let unsaved = {
            let state = &mut *locked(&state);
            next = if next < state.entries.len() { next } else { 0 };
            let platform_file = observer
                .settings
                .platform_cert
                .as_ref()
                .and_then(|path| path.metadata().and_then(|file| file.modified()).ok());
            let common = (
                observer.store.stamp(&Slot::Authority),
                observer.store.stamp(&Slot::Platform),
                observer.store.is_writer().ok(),
                platform_file,
            );
            notice_changes(state, observer, next..next + STAMPS_PER_TICK, digest(common));
            next += STAMPS_PER_TICK;
            std::mem::take(&mut state.claims_unsaved).then(|| state.claims.clone()).flatten()
        };
        if let (Some(claims), Some(folder)) = (unsaved, &folder)
            && let Err(error) = folder.set_claims(&claims)
        {
            locked(&state).claims_unsaved = true;
            if folder.is_writer().unwrap_or(true) {
                throttled!(warn, %error, "can't record which Domain has which host");
            }
        }
        tokio::time::sleep(TICK).await;
    }
}

/// Compares the endpoints of all, and the slots of those at `stamped`. `common` is a digest of what all share.
fn notice_changes(state: &mut State, observer: &Observer, stamped: std::ops::Range<usize>, common: u64) {
    for (at, entry) in state.entries.values_mut().enumerate() {
        let mut seen = entry.seen;
        let assignment = entry.assignment.borrow();
        seen[0] = digest(
            assignment.workload.as_ref().map(|workload| (workload.endpoints(), workload.awaits_verdict())),
        );
        if stamped.contains(&at) {
            let own = observer.store.stamp(&Slot::Certificate(assignment.domain.name.clone()));
            let identity = assignment
                .domain
                .mtls
                .then(|| observer.store.stamp(&observer.slot(&assignment.domain, Pair::Identity)));
            seen[1] = digest((common, own, identity));
        }
        drop(assignment);
        if std::mem::replace(&mut entry.seen, seen) != seen {
            entry.assignment.send_modify(|_| ());
        }
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut digest = DefaultHasher::new();
    value.hash(&mut digest);
    digest.finish()
}
