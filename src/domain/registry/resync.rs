//! Notices what changes outside the configuration: endpoints, and what others write to the store.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::entries::DomainEntries;
use crate::domain::controller::DomainContext;
use crate::domain::observe::Observer;
use crate::domain::store::StoreKey;
use crate::sys::task::locked;

/// How often endpoints are compared with those that the controllers know.
const TICK: Duration = Duration::from_secs(1);
/// Each tick looks at the store for this many Domains, in turn, which bounds its cost.
const STAMPS_PER_TICK: usize = 100;

/// Wakes each controller whose endpoints or stored files have changed.
pub async fn resync(entries: Arc<Mutex<DomainEntries>>, context: Arc<DomainContext>) {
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
            entry.notice_stored((common, store.stamp(&StoreKey::Certificate(name.clone())), identity));
        }
    }
    if turn.end < entries.len() { turn.end } else { 0 }
}
