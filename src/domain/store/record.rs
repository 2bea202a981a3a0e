//! The record of which Domain has which host, and of which enforce mTLS.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Claim, Domain, Hostname, ObjectName};

#[derive(Clone, Debug, Default)]
pub struct ClaimRecord {
    entries: BTreeMap<(ObjectName, Hostname), Recorded>,
    /// Why the stored record can't be read. The entries are then only what this process has seen.
    pub unreadable: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Recorded {
    pub granted: bool,
    pub enforced: bool,
    /// The last load of this process that had the Domain, or 0. It isn't stored.
    pub seen_in: u64,
}

/// The record as its two files have it.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct StoredRecord {
    /// The Domain that each host is granted to.
    pub claims: BTreeMap<String, String>,
    /// The host of each Domain, and whether it enforces mTLS.
    pub enforcement: BTreeMap<String, StoredEnforcement>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct StoredEnforcement {
    host: String,
    enforced: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("it holds something that is not a Domain's name and a host")]
pub struct BadEntry;

impl ClaimRecord {
    pub fn from_stored(stored: &StoredRecord) -> Result<Self, BadEntry> {
        let key = |name: &str, host: &str| name.parse().ok().zip(Hostname::parse(host).ok()).ok_or(BadEntry);
        let mut entries = BTreeMap::new();
        for (name, &StoredEnforcement { ref host, enforced }) in &stored.enforcement {
            entries.insert(key(name, host)?, Recorded { granted: false, enforced, seen_in: 0 });
        }
        for (host, name) in &stored.claims {
            // A claim without a mark, as 0.1 wrote them all, may be an enforced one.
            let unknown = Recorded { granted: true, enforced: true, seen_in: 0 };
            entries.entry(key(name, host)?).or_insert(unknown).granted = true;
        }
        Ok(Self { entries, unreadable: None })
    }

    pub fn to_stored(&self) -> StoredRecord {
        let mut stored = StoredRecord::default();
        for (name, host, &Recorded { granted, enforced, .. }) in self.iter() {
            stored
                .enforcement
                .insert(name.to_string(), StoredEnforcement { host: host.to_string(), enforced });
            if granted {
                stored.claims.insert(host.to_string(), name.to_string());
            }
        }
        stored
    }

    /// The record of these Domains and no others. `seen_in` gives the last load that had each.
    pub fn succeeded_by(&self, domains: &[(Domain, Claim)], seen_in: impl Fn(&ObjectName) -> u64) -> Self {
        let recorded = domains.iter().filter(|(domain, claim)| domain.mtls || claim.has_host());
        let entry = |(Domain { name, host, mtls, .. }, claim): &(Domain, Claim)| {
            let recorded = Recorded { granted: claim.has_host(), enforced: *mtls, seen_in: seen_in(name) };
            ((name.clone(), host.clone()), recorded)
        };
        Self { entries: recorded.map(entry).collect(), unreadable: self.unreadable.clone() }
    }

    /// Adds what this process has seen to what was stored.
    pub fn extend(&mut self, newer: Self) {
        self.entries.extend(newer.entries);
    }

    pub fn is_whole(&self) -> bool {
        self.unreadable.is_none()
    }

    pub fn has_granted(&self, domain: &Domain) -> bool {
        self.entries.get(&(domain.name.clone(), domain.host.clone())).is_some_and(|recorded| recorded.granted)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ObjectName, &Hostname, &Recorded)> {
        self.entries.iter().map(|((name, host), recorded)| (name, host, recorded))
    }
}
