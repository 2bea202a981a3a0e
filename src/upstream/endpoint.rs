//! One address of a backend, and what its failures have shown.

use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::Notify;

use super::backend::BackendState;
use crate::model::{Address, Host, source_for};
use crate::protocol::Hello;
use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::BackendStats;

/// An endpoint that has answered before is failing only after this many hellos in a row without an answer, since a
/// client may send one that deserves none.
const UNANSWERED_IN_A_ROW: u32 = 3;

pub struct Endpoint {
    pub addr: Address,
    pub backend: Arc<BackendStats>,
    /// A client's name has led to it. The gateway sends such an address nothing of its own.
    pub is_by_name: bool,
    connections: AtomicU32,
    /// How many pools have the endpoint. A connection may hold it long after the last one has let go.
    pools: AtomicU32,
    /// This and `unanswered` mirror `history`, so that a connection to an endpoint that works takes no lock.
    is_resting: AtomicBool,
    /// How many hellos in a row it has not answered.
    unanswered: AtomicU32,
    pub(super) was_dialled: AtomicBool,
    pub(super) has_answered: AtomicBool,
    pub(super) history: Mutex<FailureHistory>,
}

pub(super) struct FailureHistory {
    backend: Arc<BackendState>,
    pub rest: Option<Box<Rest>>,
    /// A client's hello that the endpoint closed on. Until it answers one, the gateway tries hellos of its own there.
    pub suspect: Option<Box<Hello>>,
    has_recheck: bool,
    /// Set while its latest hellos have had no answer. Clients chose those, so this is shown and moves no client.
    pub failing: Option<Box<Unanswered>>,
    has_watch: bool,
    /// The cause of the last rest or failing, once that is over.
    pub past_failure: Option<Box<Failure>>,
    name: Option<Box<SourceName>>,
}

impl FailureHistory {
    fn clear(&mut self) {
        self.rest = None;
        self.suspect = None;
    }

    fn failure(&self) -> Option<&Failure> {
        self.rest.as_ref().map(|rest| &rest.failure).or(self.failing.as_ref().map(|failing| &failing.failure))
    }
}

/// The name that last gave an endpoint's address.
struct SourceName {
    host: Host,
    /// Has the name looked up again.
    doubts: Arc<Notify>,
}

pub(super) struct Unanswered {
    pub failure: Failure,
    pub hello: Hello,
}

pub(super) struct Rest {
    pub failure: Failure,
    /// The endpoint accepts connections and then closes them, so a connect proves nothing.
    pub needs_answer: bool,
}

/// The latest error of an endpoint or of its check.
#[derive(Clone, Serialize)]
pub struct Failure {
    pub error: String,
    pub at: Timestamp,
}

impl Failure {
    pub fn now(error: impl ToString) -> Self {
        Self { error: error.to_string(), at: Timestamp::now() }
    }
}

impl Endpoint {
    pub fn new(addr: Address, stats: Arc<BackendStats>, backend: Arc<BackendState>) -> Self {
        let is_by_name = backend.settings.by_name.is_some();
        let history = FailureHistory {
            backend,
            rest: None,
            suspect: None,
            has_recheck: false,
            failing: None,
            has_watch: false,
            past_failure: None,
            name: None,
        };
        Self {
            addr,
            backend: stats,
            is_by_name,
            connections: 0.into(),
            pools: 0.into(),
            is_resting: false.into(),
            unanswered: 0.into(),
            was_dialled: false.into(),
            has_answered: false.into(),
            history: history.into(),
        }
    }

    pub fn connections(&self) -> u32 {
        self.connections.load(Relaxed)
    }

    pub fn is_resting(&self) -> bool {
        self.is_resting.load(Relaxed)
    }

    /// Whether its latest hellos have had no answer.
    pub fn is_failing(&self) -> bool {
        self.unanswered.load(Relaxed) > 0 && locked(&self.history).failing.is_some()
    }

    /// The settings of the pool that it joined last.
    pub fn backend_state(&self) -> Arc<BackendState> {
        locked(&self.history).backend.clone()
    }

    /// Why it rests or is failing, if it does.
    pub fn failure(&self) -> Option<Failure> {
        locked(&self.history).failure().cloned()
    }

    /// Its failure, or the last that it had.
    pub fn last_failure(&self) -> Option<Failure> {
        self.failure().or_else(|| locked(&self.history).past_failure.as_deref().cloned())
    }

    /// Whether only connections still hold it.
    pub fn is_removed(&self) -> bool {
        self.pools.load(Relaxed) == 0
    }

    /// Whether the error is our own shortage. Running out of source ports reads like having no
    /// address of the endpoint's family, so the two are told apart.
    pub fn is_blameless_for(&self, error: &io::Error) -> bool {
        let has_route = || self.addr.as_ip().is_some_and(|addr| source_for(addr).is_ok());
        sys::is_shortage(error) || (error.kind() == io::ErrorKind::AddrNotAvailable && has_route())
    }

    /// Ends a rest that a failed connect began.
    pub fn note_connected(&self) {
        if self.is_resting() {
            self.change(|history| drop(history.rest.take_if(|rest| !rest.needs_answer)));
        }
    }

    /// A hello has been answered, which ends any rest and any doubt.
    pub fn note_answered(&self) {
        self.has_answered.store(true, Relaxed);
        if self.is_resting() || self.unanswered.load(Relaxed) > 0 {
            self.unanswered.store(0, Relaxed);
            self.change(|history| {
                history.clear();
                history.failing = None;
            });
        }
    }

    /// A check at the endpoint's own port has passed. Over TLS, it has had a hello answered.
    pub(super) fn note_check_passed(&self, is_tls: bool) {
        self.note_connected();
        if is_tls {
            self.has_answered.store(true, Relaxed);
            self.change(|history| history.failing = None);
        }
    }

    /// The gateway's own hellos had no answer, but none of them is known to deserve one. So the endpoint doesn't rest.
    pub(super) fn note_unproven(&self) {
        self.change(FailureHistory::clear);
    }

    /// A client's hello has had no answer. Says whether that has happened often enough in a row to mean something.
    pub(super) fn note_unanswered(&self) -> bool {
        self.unanswered.fetch_add(1, Relaxed) >= UNANSWERED_IN_A_ROW - 1
    }

    /// Marks the endpoint as failing. Says whether a watch has to be started, because none is running.
    pub(super) fn note_failing(&self, unanswered: Unanswered) -> bool {
        // An answer ends the failing only if it finds the count above zero.
        self.unanswered.fetch_max(1, Relaxed);
        let history = &mut *locked(&self.history);
        history.failing = Some(unanswered.into());
        !std::mem::replace(&mut history.has_watch, true)
    }

    pub(super) fn note_connect_failure(&self, error: &io::Error) {
        self.look_up_again();
        self.change(|history| {
            let needs_answer = history.rest.as_ref().is_some_and(|rest| rest.needs_answer);
            history.rest = Some(Box::new(Rest { failure: Failure::now(error), needs_answer }));
        });
    }

    /// The endpoint closed on the gateway's own hello too. That counts only if no client has been answered meanwhile.
    pub(super) fn note_own_hello_failure(&self, error: impl ToString) {
        self.change(|history| {
            if history.suspect.is_some() {
                history.rest = Some(Box::new(Rest { failure: Failure::now(error), needs_answer: true }));
            }
        });
    }

    /// Has the name that gave this address looked up again, if one did. Call it when a connect has failed.
    pub fn look_up_again(&self) {
        if let Some(name) = &locked(&self.history).name {
            name.doubts.notify_one();
        }
    }

    /// The name that last gave its address. It stays once the endpoint is removed.
    pub fn name(&self) -> Option<Host> {
        locked(&self.history).name.as_ref().map(|name| name.host.clone())
    }

    pub(super) fn set_name(&self, host: &Host, doubts: &Arc<Notify>) {
        locked(&self.history).name = Some(SourceName { host: host.clone(), doubts: doubts.clone() }.into());
    }

    /// Adds the endpoint to a pool. Rechecks use the settings of the pool that it joined last.
    pub(super) fn join(&self, backend: &Arc<BackendState>) {
        self.pools.fetch_add(1, Relaxed);
        backend.forget_answered();
        locked(&self.history).backend = backend.clone();
    }

    pub(super) fn leave(&self) {
        self.pools.fetch_sub(1, Relaxed);
    }

    /// Marks the endpoint as suspect. Gives its backend if a recheck has to be started, because none is running.
    pub(super) fn suspect(&self, hello: Option<&Hello>) -> Option<Arc<BackendState>> {
        let history = &mut *locked(&self.history);
        if let Some(hello) = hello {
            // An answer clears the doubt only if it finds the count above zero.
            self.unanswered.fetch_max(1, Relaxed);
            history.suspect = Some(Box::new(hello.clone()));
        }
        (!std::mem::replace(&mut history.has_recheck, true)).then(|| history.backend.clone())
    }

    /// The settings and the hello that a recheck uses.
    pub(super) fn recheck_terms(&self) -> (Arc<BackendState>, Option<Hello>) {
        let history = locked(&self.history);
        (history.backend.clone(), history.suspect.as_deref().cloned())
    }

    /// Whether the endpoint's recheck has to go on. If not, the next failure starts another.
    pub(super) fn needs_recheck(&self) -> bool {
        self.change(|history| {
            if self.is_removed() {
                history.clear();
            }
            history.has_recheck = history.rest.is_some() || history.suspect.is_some();
            history.has_recheck
        })
    }

    /// The hello to try while the endpoint is failing. After `None`, the next failing starts another watch.
    pub(super) fn watched_hello(&self) -> Option<Hello> {
        let history = &mut *locked(&self.history);
        let hello =
            history.failing.as_ref().filter(|_| !self.is_removed()).map(|failing| failing.hello.clone());
        history.has_watch = hello.is_some();
        hello
    }

    /// Changes the history, and keeps its mirror in step.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut FailureHistory) -> T) -> T {
        let history = &mut *locked(&self.history);
        if let Some(failure) = history.failure() {
            history.past_failure = Some(failure.clone().into());
        }
        let result = change(history);
        self.is_resting.store(history.rest.is_some(), Relaxed);
        result
    }
}

/// Counts as one of an endpoint's connections for as long as it lives.
pub struct EndpointGuard(Arc<Endpoint>);

impl EndpointGuard {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        endpoint.connections.fetch_add(1, Relaxed);
        endpoint.was_dialled.store(true, Relaxed);
        Self(endpoint)
    }
}

impl Deref for EndpointGuard {
    type Target = Arc<Endpoint>;

    fn deref(&self) -> &Arc<Endpoint> {
        &self.0
    }
}

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}
