//! Counters by their label. They outlive the table that uses them, and so carry over a reload.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::model::ObjectId;
use crate::sys::task::locked;

/// A removed route's last counts stay long enough to be scraped, and to go on if it comes back.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(3600);

/// Each value belongs to `N` objects, such as an ingress and a route.
pub struct Registry<const N: usize, V>(Mutex<HashMap<[Arc<str>; N], Series<N, V>>>);

struct Series<const N: usize, V> {
    /// `None` for what another process has counted, of whose objects only the labels are known.
    owners: Option<[ObjectId; N]>,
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
    pub fn get(
        &self,
        labels: [&Arc<str>; N],
        owners: Option<[&ObjectId; N]>,
        create: impl FnOnce() -> V,
    ) -> Arc<V> {
        let labels = labels.map(Arc::clone);
        let owners = owners.map(|ids| ids.map(ObjectId::clone));
        let mut all = locked(&self.0);
        if let Some(known) = all.get_mut(&labels).filter(|known| owners.is_none() || known.owners == owners) {
            known.unused_since = None;
            return known.value.clone();
        }
        let value = Arc::new(create());
        all.insert(labels, Series { owners, value: value.clone(), unused_since: None });
        value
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
    use crate::model::Kind;

    fn get(registry: &Registry<1, u32>, kind: Kind, name: &str, count: u32) -> Arc<u32> {
        registry.get([&name.into()], Some([&ObjectId::unscoped(kind, name)]), || count)
    }

    #[test]
    fn keeps_what_is_held_and_for_a_while_what_has_counts() {
        let registry = Registry::default();
        let now = Instant::now();
        let held = get(&registry, Kind::TlsRoute, "held", 0);
        get(&registry, Kind::TlsRoute, "counted", 7);
        get(&registry, Kind::TlsRoute, "blank", 0);
        registry.prune(now, |count| *count > 0);
        assert_eq!(registry.collect(|_| true).len(), 2);
        registry.prune(now + KEPT_AFTER_REMOVAL, |count| *count > 0);
        assert_eq!(registry.collect(|_| true), [held]);
    }

    #[test]
    fn a_label_that_passes_to_another_object_starts_from_zero() {
        let registry = Registry::default();
        get(&registry, Kind::TlsRoute, "api", 7);
        assert_eq!(*get(&registry, Kind::TlsRoute, "api", 0), 7);
        assert_eq!(*get(&registry, Kind::Route, "api", 0), 0);
        assert_eq!(registry.collect(|_| true).len(), 1);
    }
}
