//! The paced mix of clients, and the means to quiet it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::client::Client;
use super::routes::Route;
use super::talk::Kind;
use super::wait_for;

/// A kind, how many clients make it, and each one's mean pause in milliseconds.
const MIX: [(Kind, usize, u64); 8] = [
    (Kind::Short, 4, 80),
    (Kind::LateHello, 4, 100),
    (Kind::Stream, 10, 200),
    (Kind::Bulk, 1, 1000),
    (Kind::ClientEndsFirst, 1, 200),
    (Kind::BackendEndsFirst, 1, 200),
    (Kind::SlowClient, 1, 800),
    (Kind::SlowBackend, 1, 800),
];

/// How long each QUIC client's connections last at most.
const QUIC_MIX: [Duration; 4] = [Duration::ZERO, Duration::from_secs(1), LONGEST_STREAM, LONGEST_STREAM];

const LONGEST_STREAM: Duration = Duration::from_secs(240);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Level {
    Full,
    /// Nothing starts, and only streams go on.
    Lull,
    #[default]
    Quiet,
}

#[derive(Clone, Default)]
pub struct Traffic(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    level: Level,
    serial: u64,
    open: [usize; Kind::ALL.len()],
    open_by_quic: usize,
    /// The serials of the open streams.
    streams: BTreeSet<u64>,
}

impl Traffic {
    /// Starts the clients, quiet. They last as long as the process.
    pub fn start(client: &Client) -> Self {
        let traffic = Self::default();
        for (kind, count, pause) in MIX {
            for _ in 0..count {
                let traffic = traffic.clone();
                let client = client.clone();
                thread::spawn(move || {
                    loop {
                        thread::sleep(Duration::from_millis(rand::random_range(0..2 * pause)));
                        traffic.take_turn(&client, kind);
                    }
                });
            }
        }
        for longest in QUIC_MIX {
            let traffic = traffic.clone();
            let client = client.clone();
            thread::spawn(move || {
                loop {
                    thread::sleep(Duration::from_millis(rand::random_range(0..400)));
                    traffic.take_quic_turn(&client, longest);
                }
            });
        }
        traffic
    }

    /// Returns once the connections that `level` has no room for have ended.
    pub fn set(&self, level: Level) -> Result<()> {
        self.0.lock().unwrap().level = level;
        wait_for("the clients to finish", || {
            let State { open, open_by_quic, .. } = *self.0.lock().unwrap();
            Ok(match level {
                Level::Full => true,
                Level::Lull => open.iter().sum::<usize>() == open[Kind::Stream as usize],
                Level::Quiet => open.iter().sum::<usize>() + open_by_quic == 0,
            })
        })
    }

    /// That of the latest connection.
    pub fn serial(&self) -> u64 {
        self.0.lock().unwrap().serial
    }

    pub fn streams_open_since(&self, serial: u64) -> usize {
        self.0.lock().unwrap().streams.range(..=serial).count()
    }

    fn take_quic_turn(&self, client: &Client, longest: Duration) {
        match &mut *self.0.lock().unwrap() {
            State { level: Level::Full, open_by_quic, .. } => *open_by_quic += 1,
            _ => return,
        }
        let end = Instant::now() + longest.mul_f64(rand::random());
        client.visit_by_quic(rand::random::<u32>().into(), || {
            Instant::now() < end && self.0.lock().unwrap().level != Level::Quiet
        });
        self.0.lock().unwrap().open_by_quic -= 1;
    }

    fn take_turn(&self, client: &Client, kind: Kind) {
        let serial = {
            let mut state = self.0.lock().unwrap();
            if state.level != Level::Full {
                return;
            }
            state.open[kind as usize] += 1;
            state.serial += 1;
            let serial = state.serial;
            state.streams.extend(matches!(kind, Kind::Stream).then_some(serial));
            serial
        };
        let route = Route::ALL[rand::random_range(0..Route::ALL.len())];
        let end = Instant::now() + LONGEST_STREAM.mul_f64(rand::random());
        client.visit(route, kind.seed(serial), || {
            Instant::now() < end && self.0.lock().unwrap().level != Level::Quiet
        });
        let mut state = self.0.lock().unwrap();
        state.open[kind as usize] -= 1;
        state.streams.remove(&serial);
    }
}
