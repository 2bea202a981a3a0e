//! Background traffic that must not notice what a test does to the gateway.

use std::net::SocketAddr;
use std::panic;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Gateway, Hello, KIB, Peer, noise, wait_until};

/// Between rounds: leaves the cores to the gateway, and the ports to other tests.
const PAUSE: Duration = Duration::from_millis(3);

/// Rounds of some exchange with a [`Backend::named`](super::Backend::named), on a thread.
pub struct Traffic {
    /// Dropping it stops the thread.
    running: Sender<()>,
    rounds: Arc<AtomicUsize>,
    thread: JoinHandle<()>,
}

impl Traffic {
    /// One short connection after another, each of which must be served.
    pub fn connections(address: SocketAddr, host: &str) -> Self {
        let hello = Hello::to(host);
        Self::repeat(move || assert_ne!(Gateway::who_answers(address, &hello), "nobody"))
    }

    /// One long connection, whose every byte must come back.
    #[track_caller]
    pub fn stream(address: SocketAddr, host: &str) -> Self {
        let hello = Hello::to(host).bytes();
        let client = Peer::connect(address);
        client.send(&hello);
        client.greeting().expect("a backend");
        client.expect(hello);
        let block = noise(128 * KIB);
        Self::repeat(move || client.deliver(&block, &client))
    }

    /// Waits for one more whole round, stops, and fails the test if any round failed.
    #[track_caller]
    pub fn finish(self) {
        let rounds = || self.rounds.load(Ordering::Relaxed);
        let enough = rounds() + 2;
        wait_until("traffic to move", || rounds() >= enough || self.thread.is_finished());
        drop(self.running);
        if let Err(failure) = self.thread.join() {
            panic::resume_unwind(failure);
        }
    }

    /// Any round, which fails by panicking.
    pub fn repeat(round: impl Fn() + Send + 'static) -> Self {
        let (running, stopped) = mpsc::channel();
        let rounds = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&rounds);
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                round();
                counter.fetch_add(1, Ordering::Relaxed);
            }
        });
        Self { running, rounds, thread }
    }
}
