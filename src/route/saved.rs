//! What a table has learnt while it served, as that passes to the next process in an upgrade.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::actions::CompiledAction;
use super::table::Table;
use crate::model::{Address, Hostname};
use crate::upstream::Workload;

#[derive(Serialize, Deserialize)]
pub struct SavedTable {
    /// The endpoints that may have each enforced host.
    verdicts: HashMap<Hostname, Vec<Address>>,
    /// How many connections each destination of a rule has taken.
    taken: Vec<(SavedRule, Vec<u64>)>,
}

/// A rule with its destinations and their weights. Counts mean nothing under other weights.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct SavedRule {
    route: Arc<str>,
    rule: u32,
    weights: Vec<(Arc<str>, u32)>,
}

impl Table {
    pub fn save(&self) -> SavedTable {
        let enforced = self.hosts.workloads().filter_map(Workload::enforced);
        let taken = |action: &CompiledAction| {
            action.target.backends().iter().map(|backend| backend.taken.load(Relaxed)).collect()
        };
        SavedTable {
            verdicts: enforced
                .filter_map(|(host, allowlist)| Some((host.clone(), allowlist.proven()?)))
                .collect(),
            taken: self.used_actions().map(|action| (SavedRule::of(action), taken(action))).collect(),
        }
    }

    /// The routes' counters must have been restored.
    pub fn restore(&self, SavedTable { mut verdicts, taken }: SavedTable) {
        for (host, allowlist) in self.hosts.workloads().filter_map(Workload::enforced) {
            if let Some(proven) = verdicts.remove(host) {
                allowlist.inherit(proven);
            }
        }
        let taken: HashMap<_, _> = taken.into_iter().collect();
        for action in self.used_actions() {
            for (backend, count) in
                action.target.backends().iter().zip(taken.get(&SavedRule::of(action)).into_iter().flatten())
            {
                backend.taken.fetch_add(*count, Relaxed);
            }
        }
    }

    fn used_actions(&self) -> impl Iterator<Item = &CompiledAction> {
        let actions = self.actions.by_route.iter().flat_map(|rules| rules.iter());
        // The plain HTTP of a rule has that rule's number, so its counts couldn't be told from those of its TLS.
        actions.map(Arc::as_ref).filter(|action| action.http.is_none() && action.route.counts().is_some())
    }
}

impl SavedRule {
    fn of(action: &CompiledAction) -> Self {
        let weights = action
            .target
            .backends()
            .iter()
            .map(|backend| (backend.pool.spec.backend.label.clone(), backend.weight));
        Self { route: action.route.route.clone(), rule: action.scope.rule, weights: weights.collect() }
    }
}
