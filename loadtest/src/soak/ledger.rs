//! What the clients, the backends and the faults have done, for judging each connection.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::nameserver::TTL;
use super::routes::{Route, Site};

/// How long a failed lookup may go on refusing clients: it is kept for its TTL, from when a slow network has delivered it.
const FAILURE_KEPT: Duration = Duration::from_millis(TTL as u64 * 1000 + 500);

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Entries>>);

impl Ledger {
    pub fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap()
    }
}

#[derive(Default)]
pub struct Entries {
    pub made: u64,
    pub whole: u64,
    /// Two parts of `whole`.
    pub whole_by_name: u64,
    pub whole_by_forward: u64,
    pub whole_by_quic: u64,
    pub stalled: u64,
    pub lost_to_kill: u64,
    /// The part of `lost_to_kill` that stalled, because the network lost a reset.
    pub missed_resets: u64,
    pub lost_to_limit: u64,
    pub lost_to_lookup: u64,
    pub bytes: u64,
    pub violations: Vec<String>,
    /// By seed, where a backend tells the client whether its half went well.
    pub receipts: HashMap<u64, Sender<Result<()>>>,
    /// While the mortal backend was being killed.
    pub dying: Spells,
    /// From then until it listened again.
    pub dead: Spells,
    pub starved: Spells,
    pub dns_failing: Spells,
    /// While the moving route may have led to each colour.
    pub blue: Spells,
    pub green: Spells,
}

impl Entries {
    pub fn colour(&mut self, colour: Site) -> &mut Spells {
        if colour == Site::Blue { &mut self.blue } else { &mut self.green }
    }

    pub fn count_whole(&mut self, route: Route) {
        self.whole += 1;
        self.whole_by_name += u64::from(route == Route::Named);
        self.whole_by_forward += u64::from(route == Route::Forwarded);
    }

    /// Whether a connection for `route`, begun at `start`, may be greeted by `site` now.
    pub fn allows(&mut self, route: Route, site: Site, start: Instant) -> bool {
        match route {
            Route::Fixed => site == Site::Fixed,
            Route::Moving => matches!(site, Site::Blue | Site::Green) && self.colour(site).since(start),
            Route::Resolved => site == Site::Resolved,
            Route::Named => site == Site::Named,
            Route::Forwarded => site == Site::Forwarded,
            Route::Pair => matches!(site, Site::Survivor | Site::Mortal),
            Route::Mortal => site == Site::Mortal,
        }
    }

    /// Books a connection that has just failed, if a fault explains that. `site` is who greeted it.
    pub fn excuse(&mut self, route: Route, site: Option<Site>, start: Instant) -> bool {
        let killed = match (route, site) {
            // A pair's connection that starts after the kill must be retried at the survivor.
            (_, Some(Site::Mortal)) | (Route::Pair, None) => self.dying.since(start),
            (Route::Mortal, None) => self.dead.since(start),
            _ => false,
        };
        // What is established must outlast the limit.
        let limited = !killed && site.is_none() && self.starved.since(start);
        // A lookup needs a descriptor too.
        let unresolved = !limited
            && (route, site) == (Route::Named, None)
            && [&self.dns_failing, &self.starved].iter().any(|spells| spells.since(start - FAILURE_KEPT));
        self.lost_to_kill += u64::from(killed);
        self.lost_to_limit += u64::from(limited);
        self.lost_to_lookup += u64::from(unresolved);
        killed || limited || unresolved
    }
}

/// A condition that comes and goes.
#[derive(Default)]
pub struct Spells {
    holds: bool,
    ended: Option<Instant>,
}

impl Spells {
    pub fn begin(&mut self) {
        self.holds = true;
    }

    pub fn end(&mut self) {
        *self = Self { holds: false, ended: Some(Instant::now()) };
    }

    /// Whether it has held at any time since `start`.
    fn since(&self, start: Instant) -> bool {
        self.holds || self.ended.is_some_and(|ended| ended >= start)
    }
}
