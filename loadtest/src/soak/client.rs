//! One connection, from its connect to its verdict.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::ledger::Ledger;
use super::outcomes::listed_connections;
use super::routes::{IMPATIENT_PORT, Route, Site};
use super::talk::{self, Kind, Talk};
use super::{STALL, wait_for};
use crate::contender::gateway;
use crate::wire::hello::{self, Request};

#[derive(Clone)]
pub struct Client {
    pub gateway: Ipv4Addr,
    pub admin: SocketAddr,
    pub lossy: bool,
    pub bulk: u64,
    pub ledger: Ledger,
}

impl Client {
    /// Makes one connection and books how it went. A stream lasts while `goes_on`.
    pub fn visit(&self, route: Route, seed: u64, goes_on: impl Fn() -> bool) {
        let (sender, receipt) = mpsc::channel();
        self.ledger.lock().receipts.insert(seed, sender);
        let start = Instant::now();
        let mut site = None;
        let mut has_missed_reset = false;
        let result = self.open(route, seed, start).and_then(|(socket, greeter)| {
            site = Some(greeter);
            let talk =
                Talk { socket: &socket, seed, bulk: self.bulk, ledger: &self.ledger }.as_client(goes_on);
            if self.lossy && greeter == Site::Mortal && talk.as_ref().is_err_and(is_stall) {
                has_missed_reset = self.may_have_missed_reset(&socket)?;
            }
            talk?;
            confirm(&receipt)
        });

        let mut ledger = self.ledger.lock();
        ledger.receipts.remove(&seed);
        match result {
            Ok(()) => ledger.count_whole(route),
            Err(error) if (has_missed_reset || !is_stall(&error)) && ledger.excuse(route, site, start) => {
                ledger.missed_resets += u64::from(has_missed_reset);
            }
            Err(error) => ledger.violations.push(format!(
                "{:?} to {} (greeted by {site:?}) failed after {:.1?}: {error:#}",
                Kind::of(seed),
                route.host(),
                start.elapsed()
            )),
        }
    }

    /// Sends `length` bytes of a hello, and waits for the gateway to give up.
    pub fn stall(&self, length: usize) -> Result<()> {
        let mut socket = self.connect(IMPATIENT_PORT)?;
        self.ledger.lock().stalled += 1;
        socket.write_all(&hello_for(Route::Fixed, 0)[..length])?;
        match socket.read_to_end(&mut Vec::new()) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => bail!("a stalled hello: {error}"),
            _ => Ok(()),
        }
    }

    /// TCP sends a reset once. If that is lost on its way to the relay or to the client, whoever only listens waits on.
    /// Offload's programs see a packet before the network loses it, so an offloaded connection must have ended.
    fn may_have_missed_reset(&self, socket: &TcpStream) -> Result<bool> {
        let client = socket.local_addr()?.to_string();
        let mut body = None;
        wait_for("the list of connections", || {
            body = gateway::get(self.admin, "/connections?limit=1000").ok().flatten();
            Ok(body.is_some())
        })?;
        let open = listed_connections(&body.unwrap_or_default())?;
        Ok(!open.iter().any(|it| it["client"] == client && it["offloaded"] == true))
    }

    fn open(&self, route: Route, seed: u64, start: Instant) -> Result<(TcpStream, Site)> {
        let mut socket = self.connect(route.port())?;
        let hello = hello_for(route, seed);
        let (first, rest) = hello.split_at(rand::random_range(1..hello.len()));
        socket.write_all(first).context("sending the hello")?;
        if Kind::of(seed) == Kind::LateHello {
            thread::sleep(Duration::from_millis(500));
        }
        socket.write_all(rest).context("sending the hello")?;

        let mut name = [0];
        socket.read_exact(&mut name).context("waiting for the greeting")?;
        let site = Site::IMMORTAL.into_iter().chain([Site::Mortal]).find(|&site| site as u8 == name[0]);
        let mut ledger = self.ledger.lock();
        match site {
            Some(site) if ledger.allows(route, site, start) => Ok((socket, site)),
            // A TLS alert, which is how the gateway may refuse.
            None if name == [21] => bail!("refused with an alert"),
            _ => {
                ledger.violations.push(format!("{} was misrouted to {site:?} {name:?}", route.host()));
                bail!("misrouted")
            }
        }
    }

    fn connect(&self, port: u16) -> Result<TcpStream> {
        let socket = TcpStream::connect_timeout(&(self.gateway, port).into(), STALL).context("connecting")?;
        self.ledger.lock().made += 1;
        talk::prepare(&socket)?;
        Ok(socket)
    }
}

fn hello_for(route: Route, seed: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    hello::write(&mut bytes, &route.host(), Request { seed, download: false });
    bytes
}

fn confirm(receipt: &Receiver<Result<()>>) -> Result<()> {
    receipt.recv_timeout(STALL).context("waiting for the backend to finish")?.context("at the backend")
}

/// A fault may end a connection, but must not leave it hanging.
fn is_stall(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    matches!(kind, Some(ErrorKind::WouldBlock | ErrorKind::TimedOut))
}
