//! Short hashes that rule out most pairs of values before they are compared. They lie side by side in memory, where
//! the values of a large configuration are scattered, and each would be a miss of the cache.

use std::hash::{BuildHasher, Hash};
use std::sync::LazyLock;

use foldhash::HashSet;
use foldhash::fast::RandomState;

/// Equal values have equal fingerprints, and so do a few others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(u32);

impl Fingerprint {
    pub fn of(value: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        Self(HASHER.hash_one(value) as u32)
    }

    /// Those that occur more than once.
    pub fn repeated(all: &[Self]) -> HashSet<Self> {
        let mut seen = HashSet::with_capacity_and_hasher(all.len(), RandomState::default());
        all.iter().copied().filter(|fingerprint| !seen.insert(*fingerprint)).collect()
    }
}
