//! All Domains, each with a controller of its own.

mod entries;
mod resync;

use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::entries::{DomainEntries, DomainEntry};
use self::resync::resync;
use super::controller::{Assignment, DomainContext, DomainController};
use super::observe::Observer;
use super::reconcile::reconcile;
use super::settings::DomainSettings;
use super::status::DomainReport;
use super::store::Store;
use crate::model::{Claim, Domain, ObjectName};
use crate::sys::task::locked;
use crate::upstream::Workload;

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
        let (publish, status) =
            watch::channel(reconcile(&assignment.domain, &assignment.claim, None, Timestamp::now()).status);
        let (assignment, told) = watch::channel(assignment);
        let controller = DomainController::new(self.context.clone(), told, publish);
        DomainEntry::new(assignment, status, runtime.spawn(controller.run()).into())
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
        self.runtime.get().or_else(|| {
            let handle = start()
                .inspect_err(|error| tracing::error!(%error, "can't start the work on Domains"))
                .ok()?;
            Some(self.runtime.get_or_init(|| handle))
        })
    }
}
