//! How snigate's cost grows with routes, files, reloads, workers, idle connections, Domains and distinct names.

pub mod check;
pub mod domains;
pub mod files;
pub mod flood;
pub mod idle;
pub mod kernel;
pub mod reload;
pub mod upgrade;
pub mod workers;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::contender::gateway::{self, Gateway};
use crate::contender::{Contender, Entry, Kind, Setting, process};
use crate::host::usage::Family;
use crate::load::{Load, Operation, Pace};
use crate::names::Routes;

const MIB: f64 = (1 << 20) as f64;

pub struct Bench {
    pub program: PathBuf,
    pub core: usize,
}

struct Running {
    contender: Contender,
    family: Family,
    admin: SocketAddr,
}

impl Bench {
    fn start(&self, routes: usize, workers: usize) -> Result<Running> {
        self.start_with(Routes::exact(routes), workers)
    }

    fn start_with(&self, routes: Routes, workers: usize) -> Result<Running> {
        let [admin] = process::free_addresses()?;
        let flags = vec![format!("--admin={admin}"), format!("--workers={workers}")];
        let setting = Setting { core: self.core, routes, connections: 0 };
        let gateway = Gateway::new(self.program.clone(), flags);
        let contender = Entry::new("snigate", Kind::Gateway(gateway, setting)).start()?;
        while gateway::get(admin, "/readyz")?.is_none() {
            thread::sleep(Duration::from_millis(10));
        }
        Ok(Running { family: contender.family().context("no process")?, contender, admin })
    }
}

/// Runs `work` on a thread while a held connection pings, and gives the slowest round trip.
fn while_pinging<T: Send>(load: &mut Load, work: impl FnOnce() -> Result<T> + Send) -> Result<(T, Duration)> {
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        let mut slowest = Duration::ZERO;
        while !worker.is_finished() {
            let pace = Pace::Fixed { per_second: 400, length: Duration::from_millis(50) };
            slowest = load.run(Operation::Exchange, 1, pace)?.into_iter().fold(slowest, Duration::max);
        }
        Ok((worker.join().map_err(|_| anyhow!("a thread panicked"))??, slowest))
    })
}
