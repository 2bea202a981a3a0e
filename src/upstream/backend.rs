//! What the endpoints of one pool share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::budget::{Budget, share_of};
use crate::model::{Address, Backend};
use crate::protocol::Hello;
use crate::sys;
use crate::sys::task::locked;

/// The rate of each of the two budgets of checks. A plain connect takes some 100 µs, so this is a tenth of a core.
const CHECKS_PER_SECOND: u32 = 1000;
/// Enough to refresh 60,000 names at the longest TTL that is followed.
const LOOKUPS_PER_SECOND: u32 = 2000;
/// RFC 8305's delay between two attempts.
const LEAST_RACE_DELAY: Duration = Duration::from_millis(250);
/// A faster connect can't lengthen the race delay, so it isn't worth a write that all workers would share.
const NOTABLE_CONNECT_MICROS: u32 = 20_000;

/// Where checks and lookups run, and what they and racing connects may use. There is one for the process.
pub struct Background {
    pub runtime: Handle,
    /// Checks of endpoints that work end at once, so they never queue behind the others.
    pub passing: Budget,
    pub failing: Budget,
    pub lookups: Budget,
    /// Notified whenever a check gets its first verdict.
    pub first_verdicts: Notify,
    racers: Arc<Semaphore>,
}

impl Background {
    pub fn new(runtime: Handle) -> Self {
        Self {
            runtime,
            passing: Budget::new(CHECKS_PER_SECOND),
            failing: Budget::new(CHECKS_PER_SECOND),
            lookups: Budget::new(LOOKUPS_PER_SECOND),
            first_verdicts: Notify::new(),
            racers: Arc::new(Semaphore::new(share_of(sys::raise_file_limit()))),
        }
    }
}

/// The right to a descriptor beyond a connection's two.
pub type RacePermit = OwnedSemaphorePermit;

pub struct BackendState {
    pub settings: Arc<Backend>,
    pub background: Arc<Background>,
    usual_connect_micros: AtomicU32,
    /// A hello, and the endpoint that answered it. The gateway's own hellos copy its name and ALPN ids.
    answered: Mutex<Option<Box<(Hello, Address)>>>,
    wants_answered: AtomicBool,
}

impl BackendState {
    pub fn new(settings: Arc<Backend>, background: Arc<Background>) -> Self {
        Self {
            settings,
            background,
            usual_connect_micros: 0.into(),
            answered: Mutex::default(),
            wants_answered: true.into(),
        }
    }

    /// How long a connect goes unanswered before another joins it.
    pub fn race_delay(&self) -> Duration {
        LEAST_RACE_DELAY.max(Duration::from_micros(self.usual_connect_micros.load(Relaxed).into()) * 3)
    }

    pub fn race_permit(&self) -> Option<RacePermit> {
        self.background.racers.clone().try_acquire_owned().ok()
    }

    /// Keeps a moving average as TCP does, in which one lost SYN counts for little.
    pub fn note_connect(&self, took: Duration) {
        let usual = self.usual_connect_micros.load(Relaxed);
        let took = u32::try_from(took.as_micros()).unwrap_or(u32::MAX);
        if usual.max(took) >= NOTABLE_CONNECT_MICROS {
            let took = took.min(2 * self.race_delay().as_micros().min((u32::MAX / 2).into()) as u32);
            self.usual_connect_micros.store(usual - usual / 8 + took / 8, Relaxed);
        }
    }

    pub fn note_answered(&self, hello: &Hello, by: &Address) {
        if self.wants_answered.load(Relaxed) && self.wants_answered.swap(false, Relaxed) {
            *locked(&self.answered) = Some(Box::new((hello.clone(), by.clone())));
        }
    }

    /// Forgets the answered hello when the endpoints change, since the one that answered it may have gone.
    pub fn forget_answered(&self) {
        *locked(&self.answered) = None;
        self.wants_answered.store(true, Relaxed);
    }

    /// A hello that an endpoint has answered. The next call gives a newer one, if there is any by then.
    pub fn answered_hello(&self) -> Option<(Hello, Address)> {
        self.wants_answered.store(true, Relaxed);
        locked(&self.answered).as_deref().cloned()
    }
}
