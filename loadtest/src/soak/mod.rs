//! Checked traffic through one gateway, while everything around it fails in turn.

mod client;
mod faults;
mod holdings;
mod ledger;
mod lineage;
mod nameserver;
mod network;
mod outcomes;
mod quic;
mod routes;
pub mod sandbox;
mod server;
mod talk;
mod traffic;
mod verdict;

use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::Pid;

use self::client::Client;
use self::faults::Faults;
use self::holdings::Holdings;
use self::ledger::Ledger;
use self::lineage::Lineage;
use self::nameserver::Nameserver;
use self::network::Network;
use self::routes::Site;
use self::server::Server;
use self::traffic::{Level, Traffic};
use self::verdict::Verdict;

/// Generous, so that a busy machine doesn't fail a run.
const STALL: Duration = Duration::from_secs(30);

/// Must be called inside the [`sandbox`]. A run that fails leaves its logs behind.
pub fn run(program: &Path, duration: Duration, lossy: bool, offload: bool) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("soak-").tempdir()?;
    let ledger = Ledger::default();
    let result = set_up(program, folder.path(), lossy, offload, &ledger)
        .and_then(|faults| play(faults, duration, offload));
    if result.is_err() {
        for violation in ledger.lock().violations.iter().take(20) {
            eprintln!("violation: {violation}");
        }
        eprintln!("the logs are in {}", folder.keep().display());
    }
    result
}

fn set_up(program: &Path, folder: &Path, lossy: bool, offload: bool, ledger: &Ledger) -> Result<Faults> {
    let network = Network::make(folder, lossy)?;
    if offload {
        network.raise_firewall()?;
    }
    // Enough to fill the buffers on the way, which grow far larger on loopback.
    let bulk = if lossy { 500_009 } else { 6_000_011 };
    for site in Site::IMMORTAL {
        Server::start(network.near, site, bulk, ledger)?;
    }
    quic::serve(network.near)?;
    let mortal = Some(Server::start(network.near, Site::Mortal, bulk, ledger)?);
    let nameserver = Nameserver::start(network.near)?;
    let colour = Site::Blue;
    ledger.lock().colour(colour).begin();
    let manifests = routes::manifests(network.gateway, network.near, colour);
    let gateway = Lineage::start(program, folder, &network, &manifests, offload)?;
    let client =
        Client { gateway: network.gateway, admin: gateway.admin, lossy, bulk, ledger: ledger.clone() };
    Ok(Faults { network, nameserver, gateway, client, mortal, colour, cycles: 0 })
}

/// Upgrades only in the first half, since a new process would hide a leak.
fn play(mut faults: Faults, duration: Duration, offload: bool) -> Result<()> {
    let start = Instant::now();
    let traffic = Traffic::start(&faults.client);
    let fresh = Holdings::at_rest(faults.gateway.pid)?;

    traffic.set(Level::Full)?;
    let mut upgrades = 0;
    let mut streams_moved = 0;
    // Leaves room in the first half for this cycle and for the warm-up.
    while upgrades == 0 || start.elapsed() + start.elapsed() * 2 / upgrades < duration / 2 {
        faults.cycle()?;
        traffic.set(Level::Lull)?;
        outcomes::reconcile(&faults.gateway)?;
        traffic.set(Level::Full)?;
        // So that the upgrade meets connections at every stage.
        thread::sleep(Duration::from_secs(1));
        let serial = traffic.serial();
        faults.gateway.upgrade()?;
        let crossed = traffic.streams_open_since(serial);
        ensure!(crossed > 0, "no stream was open across an upgrade");
        streams_moved += crossed;
        upgrades += 1;
    }

    faults.cycle()?;
    traffic.set(Level::Quiet)?;
    outcomes::wait_for_none_open(&faults.gateway)?;
    outcomes::reconcile(&faults.gateway)?;
    let warm = settled(faults.gateway.pid, fresh)?;

    traffic.set(Level::Full)?;
    faults.cycle()?;
    while start.elapsed() < duration {
        faults.cycle()?;
    }
    traffic.set(Level::Quiet)?;
    outcomes::wait_for_none_open(&faults.gateway)?;
    outcomes::reconcile(&faults.gateway)?;
    let end = settled(faults.gateway.pid, fresh)?;
    let offloaded = offload.then(|| faults.gateway.offloaded_at_rest()).transpose()?;
    faults.gateway.stop()?;

    let verdict = Verdict {
        elapsed: start.elapsed(),
        cycles: faults.cycles,
        upgrades: upgrades as usize,
        streams_moved,
        offloaded,
        offloaded_by_quic: offload.then(|| outcomes::offloaded_by_quic(&faults.gateway)).transpose()?,
        dropped_by_firewall: offload.then(|| faults.network.dropped_by_firewall()).transpose()?,
        failed_queries: faults.nameserver.failed_queries(),
        retransmissions: network::retransmissions().unwrap_or(0),
        ledger: &faults.client.ledger.lock(),
        outcomes: outcomes::logged(&faults.gateway, |protocol| protocol != "quic")?,
        quic_outcomes: outcomes::logged(&faults.gateway, |protocol| protocol == "quic")?,
        fresh,
        warm,
        end,
    };
    write!(io::stdout(), "{verdict}")?;
    let complaints = verdict.complaints();
    ensure!(complaints.is_empty(), "{}", complaints.join("; "));
    Ok(())
}

/// On a lossy network, a request to the admin address may keep its descriptor for a while. One that leaks keeps it for ever.
fn settled(pid: Pid, fresh: Holdings) -> Result<Holdings> {
    let deadline = Instant::now() + 2 * STALL;
    loop {
        let held = Holdings::at_rest(pid)?;
        if held.descriptors <= fresh.descriptors + verdict::RECHECKS || Instant::now() > deadline {
            return Ok(held);
        }
    }
}

fn wait_for(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    // Longer than a stall, so that a stalled connection gets to say what it was waiting for.
    let deadline = Instant::now() + 2 * STALL;
    while !is_done()? {
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
