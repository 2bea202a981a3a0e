//! Counters by their label. They outlive the table that uses them, and so carry over a reload.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use hashbrown::hash_table::{Entry, HashTable};

use crate::model::ObjectId;
use crate::sys::task::locked;

/// A removed route's last counts stay long enough to be scraped, and to go on if it comes back.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(3600);

/// Each value belongs to `N` objects, such as an ingress and a route.
pub struct Registry<const N: usize, V> {
    all: Mutex<HashTable<Series<N, V>>>,
    hasher: RandomState,
}

/// A value is found by the labels that it has itself, so that a large table needs no copy of them.
pub trait Labelled<const N: usize> {
    fn labels(&self) -> [&Arc<str>; N];
}

struct Series<const N: usize, V> {
    /// `None` for what another process has counted, of whose objects only the labels are known.
    owners: Option<[ObjectId; N]>,
    value: Arc<V>,
    unused_since: Option<Box<Instant>>,
}

impl<const N: usize, V> Default for Registry<N, V> {
    fn default() -> Self {
        Self { all: Mutex::default(), hasher: RandomState::default() }
    }
}

impl<const N: usize, V: Labelled<N>> Registry<N, V> {
    /// An object that has the label of a removed one starts from zero, in that one's place. `create` must give a value
    /// with these labels.
    pub fn get(
        &self,
        labels: [&Arc<str>; N],
        owners: Option<[&ObjectId; N]>,
        create: impl FnOnce() -> V,
    ) -> Arc<V> {
        let owners = owners.map(|ids| ids.map(ObjectId::clone));
        let mut all = locked(&self.all);
        let mut entry = all.entry(
            self.hasher.hash_one(labels),
            |series| series.value.labels() == labels,
            |series| self.hasher.hash_one(series.value.labels()),
        );
        if let Entry::Occupied(known) = &mut entry
            && (owners.is_none() || known.get().owners == owners)
        {
            known.get_mut().unused_since = None;
            return known.get().value.clone();
        }
        entry.insert(Series { owners, value: Arc::new(create()), unused_since: None }).get().value.clone()
    }

    pub fn collect(&self, wanted: impl Fn(&V) -> bool) -> Vec<Arc<V>> {
        locked(&self.all).iter().filter(|slot| wanted(&slot.value)).map(|slot| slot.value.clone()).collect()
    }

    /// Forgets the values that neither a table nor a connection holds.
    pub fn prune(&self, now: Instant, has_counts: impl Fn(&V) -> bool) {
        locked(&self.all).retain(|slot| {
            Arc::strong_count(&slot.value) > 1
                || (has_counts(&slot.value)
                    && now - **slot.unused_since.get_or_insert_with(|| now.into()) < KEPT_AFTER_REMOVAL)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;

    type Count = (Arc<str>, u32);

    impl Labelled<1> for Count {
        fn labels(&self) -> [&Arc<str>; 1] {
            [&self.0]
        }
    }

    fn get(registry: &Registry<1, Count>, kind: Kind, name: &str, count: u32) -> Arc<Count> {
        registry.get([&name.into()], Some([&ObjectId::unscoped(kind, name)]), || (name.into(), count))
    }

    #[test]
    fn keeps_what_is_held_and_for_a_while_what_has_counts() {
        let registry = Registry::default();
        let now = Instant::now();
        let held = get(&registry, Kind::TlsRoute, "held", 0);
        get(&registry, Kind::TlsRoute, "counted", 7);
        get(&registry, Kind::TlsRoute, "blank", 0);
        registry.prune(now, |(_, count)| *count > 0);
        assert_eq!(registry.collect(|_| true).len(), 2);
        registry.prune(now + KEPT_AFTER_REMOVAL, |(_, count)| *count > 0);
        assert_eq!(registry.collect(|_| true), [held]);
    }

    #[test]
    fn a_label_that_passes_to_another_object_starts_from_zero() {
        let registry = Registry::default();
        get(&registry, Kind::TlsRoute, "api", 7);
        assert_eq!(get(&registry, Kind::TlsRoute, "api", 0).1, 7);
        assert_eq!(get(&registry, Kind::Route, "api", 0).1, 0);
        assert_eq!(registry.collect(|_| true).len(), 1);
    }
}
