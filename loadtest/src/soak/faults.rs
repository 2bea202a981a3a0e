//! What is done to the gateway while the traffic flows.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::client::Client;
use super::holdings::Holdings;
use super::lineage::Lineage;
use super::nameserver::{Mood, Nameserver};
use super::network::Network;
use super::routes::{self, Route, Site};
use super::server::Server;
use super::wait_for;

/// How long a fault, or one stage of it, is left in place.
const SPELL: Duration = Duration::from_millis(600);

pub struct Faults {
    pub network: Network,
    pub nameserver: Nameserver,
    pub gateway: Lineage,
    pub client: Client,
    pub mortal: Option<Server>,
    pub colour: Site,
    pub cycles: usize,
}

impl Faults {
    /// Each fault once. Ends the run at the first violation, while the logs still end with it.
    pub fn cycle(&mut self) -> Result<()> {
        self.reload_badly()?;
        self.reload()?;
        self.kill_backend()?;
        self.fail_dns()?;
        self.starve()?;
        self.stall_hellos()?;
        self.cycles += 1;
        ensure!(self.client.ledger.lock().violations.is_empty(), "stopped in cycle {}", self.cycles);
        Ok(())
    }

    fn manifests(&self, colour: Site) -> String {
        routes::manifests(self.network.gateway, self.network.near, colour)
    }

    /// The refused file also moves a route, so that loading a part of it would misroute.
    fn reload_badly(&self) -> Result<()> {
        self.gateway.configure(&(self.manifests(self.colour.other_colour()) + &routes::dangling_route()))?;
        wait_for("a bad reload to be refused", || {
            Ok(self.gateway.get("/metrics")?.lines().any(|line| line == "snigate_config_stale 1"))
        })?;
        thread::sleep(SPELL);
        Ok(())
    }

    fn reload(&mut self) -> Result<()> {
        let next = self.colour.other_colour();
        self.client.ledger.lock().colour(next).begin();
        self.gateway.configure(&self.manifests(next))?;
        let explain = format!("/explain?ingress=default&host={}", Route::Moving.host());
        wait_for("a reload", || Ok(self.gateway.get(&explain)?.contains(&next.name())))?;
        self.client.ledger.lock().colour(self.colour).end();
        self.colour = next;
        Ok(())
    }

    fn kill_backend(&mut self) -> Result<()> {
        let ledger = &self.client.ledger;
        ledger.lock().dead.begin();
        ledger.lock().dying.begin();
        self.mortal.take().map_or(Ok(()), Server::kill)?;
        ledger.lock().dying.end();
        thread::sleep(2 * SPELL);
        self.mortal = Some(Server::start(self.network.near, Site::Mortal, self.client.bulk, ledger)?);
        ledger.lock().dead.end();
        Ok(())
    }

    fn fail_dns(&self) -> Result<()> {
        let before = self.nameserver.failed_queries();
        self.client.ledger.lock().dns_failing.begin();
        self.nameserver.set([Mood::ServerFailure, Mood::NoSuchName, Mood::Silent][self.cycles % 3]);
        wait_for("a lookup to fail", || Ok(self.nameserver.failed_queries() > before))?;
        thread::sleep(SPELL);
        self.nameserver.set(Mood::Answering);
        self.client.ledger.lock().dns_failing.end();
        Ok(())
    }

    /// First leaves the gateway about what it holds, so that some calls fail, and then nothing.
    fn starve(&self) -> Result<()> {
        let pid = self.gateway.pid;
        let held = Holdings::now(pid)?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        let limit = |count: usize| {
            prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(count as u64), maximum })
        };
        self.client.ledger.lock().starved.begin();
        let usual = limit(held.descriptors + held.pipe_ends)?;
        thread::sleep(SPELL);
        limit(3)?;
        thread::sleep(SPELL);
        prlimit(Some(pid), Resource::Nofile, usual)?;
        self.client.ledger.lock().starved.end();
        Ok(())
    }

    fn stall_hellos(&self) -> Result<()> {
        let client = &self.client;
        thread::scope(|scope| {
            let stalls: Vec<_> = (0..16).map(|n| scope.spawn(move || client.stall(1 + n * 110))).collect();
            stalls.into_iter().try_for_each(|stall| stall.join().expect("a client panicked"))
        })
    }
}
