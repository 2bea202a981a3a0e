//! The paced mix of clients, and the means to quiet it.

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
}

impl Traffic {
    /// Starts the clients, quiet. They last as long as the process.
    pub fn start(client: &Client) -> Self {
        let traffic = Self::default();
        for (kind, count, pause) in MIX {
            for _ in 0..count {
                let (traffic, client) = (traffic.clone(), client.clone());
                thread::spawn(move || {
                    loop {
                        thread::sleep(Duration::from_millis(rand::random_range(0..2 * pause)));
                        traffic.take_turn(&client, kind);
                    }
                });
            }
        }
        traffic
    }

    /// Returns once the connections that `level` has no room for have ended.
    pub fn set(&self, level: Level) -> Result<()> {
        self.0.lock().unwrap().level = level;
        wait_for("the clients to finish", || {
            let open = self.0.lock().unwrap().open;
            Ok(match level {
                Level::Full => true,
                Level::Lull => open.iter().sum::<usize>() == open[Kind::Stream as usize],
                Level::Quiet => open.iter().sum::<usize>() == 0,
            })
        })
    }

    fn take_turn(&self, client: &Client, kind: Kind) {
        let seed = {
            let mut state = self.0.lock().unwrap();
            if state.level != Level::Full {
                return;
            }
            state.open[kind as usize] += 1;
            state.serial += 1;
            kind.seed(state.serial)
        };
        let route = Route::ALL[rand::random_range(0..Route::ALL.len())];
        let end = Instant::now() + LONGEST_STREAM.mul_f64(rand::random());
        client.visit(route, seed, || Instant::now() < end && self.0.lock().unwrap().level != Level::Quiet);
        self.0.lock().unwrap().open[kind as usize] -= 1;
    }
}
