//! What the result of each attempt means, for the connection and for the endpoint.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Failover;
use crate::model::duration;
use crate::protocol::Hello;
use crate::upstream::endpoint::{Endpoint, Failure, Unanswered};
use crate::upstream::recheck;

/// A client that leaves sooner than this has not given the endpoint time to answer.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

impl Failover {
    /// The endpoint rests until a connect succeeds, and this connection doesn't try it again.
    pub fn note_failure(&mut self, endpoint: &Arc<Endpoint>, error: &io::Error) {
        if !endpoint.is_blameless_for(error) {
            endpoint.note_connect_failure(error);
            recheck::start(endpoint, None);
        }
        self.pass_over(endpoint);
    }

    /// The failure may be this client's alone, so the gateway finds out for itself. This connection moves on.
    pub fn note_doubtful_failure(&mut self, endpoint: &Arc<Endpoint>) {
        endpoint.look_up_again();
        recheck::start(endpoint, None);
        self.pass_over(endpoint);
    }

    /// This connection moves on, and the failure says nothing of the endpoint over TCP.
    pub fn pass_over(&mut self, endpoint: &Arc<Endpoint>) {
        self.failed.push((self.current, endpoint.clone()));
    }

    /// The endpoint was passed over and has answered after all, so its destination is the current one again.
    pub fn return_to(&mut self, endpoint: &Arc<Endpoint>) {
        if let Some((at, _)) = self.failed.iter().find(|(_, failed)| Arc::ptr_eq(failed, endpoint)) {
            self.current = *at;
        }
    }

    /// Another connect has won against this one, or has taken its place. No recheck goes to an address that a name has
    /// led to, so that one rests at once.
    pub fn note_overtaken(endpoint: &Arc<Endpoint>) {
        match endpoint.is_by_name {
            true => endpoint.note_connect_failure(&io::ErrorKind::TimedOut.into()),
            false => Self::note_abandoned(endpoint),
        }
    }

    /// A connect was given up before it had an answer, so the gateway finds out for itself.
    pub fn note_abandoned(endpoint: &Arc<Endpoint>) {
        endpoint.look_up_again();
        recheck::start(endpoint, None);
    }

    /// The endpoint's connect gave way to another for want of a descriptor, so it is tried again after all the others.
    pub fn set_aside(&mut self, endpoint: &Arc<Endpoint>) {
        self.set_aside.push(self.failed.len());
        self.pass_over(endpoint);
    }

    /// The endpoint accepted, and then closed without a byte. The fault may be the hello's, so it doesn't rest yet.
    pub fn note_unanswered(&mut self, endpoint: &Arc<Endpoint>, hello: &Hello, was_reset: bool) {
        let is_alone = self.backends.len() == 1 && self.pool().members.load().list.len() == 1;
        let is_repeated = count_unanswered(endpoint, hello, "closes them without answering the hello");
        // A sole endpoint gets every client whatever its state, so a hello of our own is tried there only if it
        // may settle something. A port with nothing behind it resets, since it never reads the hello.
        if !is_alone || (is_repeated && (was_reset || endpoint.has_answered.load(Relaxed))) {
            recheck::start(endpoint, Some(hello));
        }
        self.pass_over(endpoint);
    }

    /// When the endpoint that has the hello counts as silent.
    pub fn answer_due(&self) -> Option<Instant> {
        self.sent_at.map(|sent_at| sent_at + self.settings().connect_timeout.max(LEAST_PATIENCE))
    }

    /// The endpoint has had the hello, and has sent no byte so far. `is_over` says that the client has closed.
    pub fn note_silence(&mut self, endpoint: &Arc<Endpoint>, hello: &Hello, is_over: bool, now: Instant) {
        let due =
            if is_over { self.sent_at.map(|sent_at| sent_at + LEAST_PATIENCE) } else { self.answer_due() };
        if let Some(sent_at) = self.sent_at.take_if(|_| due.is_some_and(|due| now >= due)) {
            let waited =
                duration::format(Duration::from_millis((now - sent_at).as_millis() as u64 / 100 * 100));
            count_unanswered(endpoint, hello, &format!("a hello got no answer in {waited}"));
        }
    }

    pub fn note_connected(&mut self, endpoint: &Endpoint, took: Duration) {
        self.sent_at = Some(Instant::now());
        endpoint.note_connected();
        self.pool().state.note_connect(took);
        self.note_taken();
    }

    /// Counts the connection for the destination that took it, once.
    pub fn note_taken(&self) {
        let declared = self.named.as_ref().map_or(&self.backends, |named| &named.declared);
        declared[self.current].taken.fetch_add((self.hello_retries == 0).into(), Relaxed);
    }
}

/// Says whether several hellos in a row have had no answer. Then the endpoint is failing, as it is at once if it has
/// never answered one.
fn count_unanswered(endpoint: &Arc<Endpoint>, hello: &Hello, fault: &str) -> bool {
    let is_repeated = endpoint.note_unanswered();
    if is_repeated || !endpoint.has_answered.load(Relaxed) {
        let failure = Failure::now(format_args!("it accepts connections, but {fault}"));
        recheck::watch(endpoint, Unanswered { failure, hello: hello.clone() });
    }
    is_repeated
}
