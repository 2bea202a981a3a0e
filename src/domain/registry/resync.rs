//! Notices what changes outside the configuration: endpoints, and what others write to the store.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::State;
use crate::domain::controller::Shared;
use crate::domain::observe::Observer;
use crate::domain::reconcile::Pair;
use crate::domain::store::{Slot, StateFolder, Store};
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

/// How often endpoints are compared with those that the keepers know.
const TICK: Duration = Duration::from_secs(1);
/// Each tick looks at the stamps of this many Domains' slots, in turn, which bounds its cost.
const STAMPS_PER_TICK: usize = 100;

/// Wakes the keepers whose endpoints or slots have changed, and saves the claims.
pub(super) async fn watch_over(
    state: Arc<Mutex<State>>,
    shared: Arc<Shared>,
    folder: Option<Arc<StateFolder>>,
) {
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
pub(super) fn notice_changes(
    state: &mut State,
    observer: &Observer,
    stamped: std::ops::Range<usize>,
    common: u64,
) {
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
