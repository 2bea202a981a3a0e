//! Counters by their label. They outlive the table that uses them, and so carry over a reload.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::model::{ByLabel, Kind, ObjectId};
use crate::sys::task::locked;

/// A removed route's last counts stay long enough to be scraped, and to go on if it comes back.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(3600);

/// Each value belongs to `N` objects, such as an ingress and a route.
pub struct Registry<const N: usize, V>(Mutex<HashMap<Labels<N>, Slot<N, V>>>);

/// Two series can't have the same labels, so ids are compared by those alone.
type Labels<const N: usize> = [ByLabel<ObjectId>; N];

struct Slot<const N: usize, V> {
    owners: [ObjectId; N],
    value: Arc<V>,
    unused_since: Option<Instant>,
}

impl<const N: usize, V> Default for Registry<N, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<const N: usize, V> Registry<N, V> {
    /// An object that has the label of a removed one starts from zero, in that one's place.
    pub fn get(&self, owners: [ObjectId; N], create: impl FnOnce() -> V) -> Arc<V> {
        let mut slots = locked(&self.0);
        let slot = match slots.entry(owners.clone().map(ByLabel)) {
            Entry::Occupied(known) if known.get().owners == owners => known.into_mut(),
            entry => {
                entry.insert_entry(Slot { owners, value: Arc::new(create()), unused_since: None }).into_mut()
            }
        };
        slot.unused_since = None;
        slot.value.clone()
    }

    /// For what another process has counted, of whose objects only the labels are known.
    pub fn labelled(&self, labels: [&str; N], create: impl FnOnce() -> V) -> Arc<V> {
        let owners = labels.map(|label| ObjectId::unscoped(Kind::TlsRoute, label));
        let mut slots = locked(&self.0);
        let slot = slots.entry(owners.clone().map(ByLabel));
        slot.or_insert_with(|| Slot { owners, value: Arc::new(create()), unused_since: None }).value.clone()
    }

    pub fn collect(&self, wanted: impl Fn(&V) -> bool) -> Vec<Arc<V>> {
        locked(&self.0).values().filter(|slot| wanted(&slot.value)).map(|slot| slot.value.clone()).collect()
    }

    /// Forgets the values that neither a table nor a connection holds.
    pub fn prune(&self, now: Instant, has_counts: impl Fn(&V) -> bool) {
        locked(&self.0).retain(|_, slot| {
            Arc::strong_count(&slot.value) > 1
                || (has_counts(&slot.value)
                    && now - *slot.unused_since.get_or_insert(now) < KEPT_AFTER_REMOVAL)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(name: &str) -> [ObjectId; 1] {
        [ObjectId::unscoped(Kind::TlsRoute, name)]
    }

    #[test]
    fn keeps_what_is_held_and_for_a_while_what_has_counts() {
        let (registry, now) = (Registry::default(), Instant::now());
        let held = registry.get(route("held"), || 0);
        registry.get(route("counted"), || 7);
        registry.get(route("blank"), || 0);
        registry.prune(now, |count| *count > 0);
        assert_eq!(registry.collect(|_| true).len(), 2);
        registry.prune(now + KEPT_AFTER_REMOVAL, |count| *count > 0);
        assert_eq!(registry.collect(|_| true), [held]);
    }

    #[test]
    fn a_label_that_passes_to_another_object_starts_from_zero() {
        let registry = Registry::default();
        registry.get(route("api"), || 7);
        assert_eq!(*registry.get(route("api"), || 0), 7);
        assert_eq!(*registry.get([ObjectId::unscoped(Kind::Route, "api")], || 0), 0);
        assert_eq!(registry.collect(|_| true).len(), 1);
    }
}
