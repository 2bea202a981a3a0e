//! All Domains, each with a controller of its own, which is woken when its input changes.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::controller::{Assignment, DomainController};
use super::jobs::DomainContext;
use super::observe::{DomainSettings, Observer};
use super::reconcile::reconcile;
use super::status::{DomainReport, Status};
use super::store::{Store, StoreKey};
use crate::model::{Claim, Domain, ObjectName};
use crate::sys::task::{Task, locked};
use crate::upstream::Workload;

/// How often endpoints are compared with those that the controllers know.
const TICK: Duration = Duration::from_secs(1);
/// Each tick looks at the store for this many Domains, in turn, which bounds its cost.
const STAMPS_PER_TICK: usize = 100;

pub struct Domains {
    context: Arc<DomainContext>,
    entries: Arc<Mutex<DomainEntries>>,
    /// The runtime is started for the first Domain, so a gateway without Domains has no such thread.
    runtime: OnceLock<Handle>,
}

impl Domains {
    pub fn new(settings: DomainSettings, store: Arc<dyn Store>) -> Self {
        store.share_stored_keys();
        let context = Arc::new(DomainContext::new(Observer::new(settings, store)));
        Self { context, entries: Arc::default(), runtime: OnceLock::new() }
    }

    pub fn reports(&self) -> Vec<DomainReport> {
        let report = |(name, entry): (&ObjectName, &DomainEntry)| DomainReport {
            metadata: name.clone(),
            host: entry.assignment.borrow().domain.host.clone(),
            status: entry.status.borrow().clone(),
        };
        locked(&self.entries).iter().map(report).collect()
    }

    /// Signals whenever [`Self::reports`] would give something else.
    #[cfg(feature = "kubernetes")]
    pub fn changes(&self) -> watch::Receiver<()> {
        self.context.changes.subscribe()
    }

    pub fn store(&self) -> &dyn Store {
        &*self.context.observer.store
    }

    /// Looks after these Domains from now on, and no others.
    pub fn assign(
        &self,
        domains: &[(Domain, Claim)],
        workload_of: impl Fn(&ObjectName) -> Option<Arc<Workload>>,
    ) {
        let entries = &mut *locked(&self.entries);
        let mut old = std::mem::take(entries);
        for (domain, claim) in domains {
            let assignment = Assignment {
                workload: workload_of(&domain.name),
                domain: Arc::new(domain.clone()),
                claim: claim.clone(),
            };
            let mut entry = match old.remove(&domain.name) {
                Some(entry) => {
                    entry.assignment.send_if_modified(|known| {
                        let before = std::mem::replace(known, assignment);
                        before.domain != known.domain || before.claim != known.claim
                    });
                    entry
                }
                None => {
                    let Some(runtime) = self.runtime() else { return };
                    self.start_controller(assignment, runtime)
                }
            };
            entry.notice_endpoints();
            entries.insert(domain.name.clone(), entry);
        }
        self.context.changes.send_replace(());
    }

    fn start_controller(&self, assignment: Assignment, runtime: &Handle) -> DomainEntry {
        let (first, _) = reconcile(&assignment.domain, &assignment.claim, None, Timestamp::now());
        let (publish, status) = watch::channel(first);
        let (assignment, told) = watch::channel(assignment);
        let controller = DomainController::new(self.context.clone(), told, publish);
        let _controller = runtime.spawn(controller.run()).into();
        DomainEntry { assignment, status, endpoints: 0, stored: 0, _controller }
    }

    /// If the runtime can't be started, enforced hosts stay closed and the next reload tries again.
    fn runtime(&self) -> Option<&Handle> {
        let start = || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().thread_name("domains").build()?;
            let handle = runtime.handle().clone();
            let resync = resync(self.entries.clone(), self.context.clone());
            std::thread::Builder::new().name("domains".to_owned()).spawn(move || runtime.block_on(resync))?;
            std::io::Result::Ok(handle)
        };
        if self.runtime.get().is_none() {
            let started =
                start().inspect_err(|error| tracing::error!(%error, "can't start the work on Domains"));
            let _ = self.runtime.set(started.ok()?);
        }
        self.runtime.get()
    }
}

type DomainEntries = BTreeMap<ObjectName, DomainEntry>;

struct DomainEntry {
    assignment: watch::Sender<Assignment>,
    status: watch::Receiver<Status>,
    /// Digests of what its controller was last woken for.
    endpoints: u64,
    stored: u64,
    _controller: Task,
}

impl DomainEntry {
    /// Wakes the controller if its workload's endpoints have changed.
    fn notice_endpoints(&mut self) {
        let workload = self.assignment.borrow().workload.clone();
        let endpoints = workload.map(|workload| (workload.endpoints(), workload.awaits_verdict()));
        self.assignment.send_if_modified(|_| update_digest(&mut self.endpoints, endpoints));
    }
}

/// Says whether `value` differs from the one that `known` was the digest of.
fn update_digest(known: &mut u64, value: impl Hash) -> bool {
    let mut digest = DefaultHasher::new();
    value.hash(&mut digest);
    std::mem::replace(known, digest.finish()) != *known
}

/// Wakes each controller whose endpoints or stored files have changed.
async fn resync(entries: Arc<Mutex<DomainEntries>>, context: Arc<DomainContext>) {
    let mut next = 0;
    loop {
        next = tick(&mut locked(&entries), &context.observer, next);
        tokio::time::sleep(TICK).await;
    }
}

/// Looks at the store for the Domains from `first` on, and gives where the next tick starts.
fn tick(entries: &mut DomainEntries, Observer { store, settings, .. }: &Observer, first: usize) -> usize {
    let platform_file =
        settings.platform_cert.as_ref().and_then(|path| path.metadata().ok()?.modified().ok());
    let shared_slots = [StoreKey::Authority, StoreKey::Platform].map(|slot| store.stamp(&slot));
    let common = (shared_slots, store.is_writer().ok(), platform_file);
    let turn = first..first + STAMPS_PER_TICK;
    for (at, (name, entry)) in entries.iter_mut().enumerate() {
        entry.notice_endpoints();
        if turn.contains(&at) {
            let identity =
                entry.assignment.borrow().domain.mtls.then(|| store.stamp(&StoreKey::Identity(name.clone())));
            let stamps = (common, store.stamp(&StoreKey::Certificate(name.clone())), identity);
            entry.assignment.send_if_modified(|_| update_digest(&mut entry.stored, stamps));
        }
    }
    if turn.end < entries.len() { turn.end } else { 0 }
}
