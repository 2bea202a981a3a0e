//! Values that outlive the table that uses them, so that counters carry over a reload.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::task::locked;

/// A removed route's last counts stay long enough to be scraped, and to go on if it comes back.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(3600);

pub struct Carried<K, V>(Mutex<HashMap<K, Slot<V>>>);

struct Slot<V> {
    value: Arc<V>,
    unused_since: Option<Instant>,
}

impl<K, V> Default for Carried<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Carried<K, V> {
    pub fn get(&self, key: K, create: impl FnOnce() -> V) -> Arc<V> {
        let mut slots = locked(&self.0);
        let slot = slots.entry(key).or_insert_with(|| Slot { value: Arc::new(create()), unused_since: None });
        slot.unused_since = None;
        slot.value.clone()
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

    #[test]
    fn keeps_what_is_held_and_for_a_while_what_has_counts() {
        let (carried, now) = (Carried::default(), Instant::now());
        let held = carried.get("held", || 0);
        carried.get("counted", || 7);
        carried.get("blank", || 0);
        carried.prune(now, |count| *count > 0);
        assert_eq!(carried.collect(|_| true).len(), 2);
        carried.prune(now + KEPT_AFTER_REMOVAL, |count| *count > 0);
        assert_eq!(carried.collect(|_| true), [held]);
    }
}
