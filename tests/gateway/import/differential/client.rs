//! Sends probes, and tells what became of each.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::probe::{Opening, Probe};
use crate::harness::{PATIENCE, Process};

/// Within every proxy's backlog, and within 1,024 descriptors even where a connection takes two hops.
const BATCH: usize = 128;
/// No file gives a backend less than a fifth of its pool, so a random draw misses it once in 10^12 runs.
const TRIES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Each of `headers` is a PROXY version and the client that it names.
    Served { backend: String, headers: Vec<String> },
    /// Any 30x.
    Redirected,
    /// By a close, a reset, an alert or an HTTP error.
    Refused,
    /// A backend was reached, and the connection ended before its answer did.
    Cut,
}

impl Outcome {
    pub fn backend(&self) -> Option<&str> {
        match self {
            Self::Served { backend, .. } => Some(backend),
            _ => None,
        }
    }

    /// The same, with a member of a pool named as the pool.
    fn pooled(mut self) -> Self {
        if let Self::Served { backend, .. } = &mut self
            && backend.starts_with("pool")
        {
            backend.truncate(backend.find('_').unwrap());
        }
        self
    }
}

/// What one proxy did with all the probes.
pub struct Observed {
    /// In the order of the probes. A member of a pool is named as the pool.
    pub outcomes: Vec<Outcome>,
    /// For each pool, the backends that answered when the first probe that reached it was sent many times.
    pub pools: BTreeMap<String, BTreeSet<String>>,
}

impl Observed {
    pub fn of(proxy: &Process, probes: &[Probe]) -> Self {
        let outcomes = Vec::from_iter(send(proxy, probes).into_iter().map(Outcome::pooled));
        let mut pools = BTreeMap::new();
        for (probe, outcome) in probes.iter().zip(&outcomes) {
            if let Some(pool) = outcome.backend().filter(|tag| tag.starts_with("pool")) {
                pools.entry(pool.to_owned()).or_insert_with(|| {
                    let tries = send(proxy, &[*probe; TRIES]);
                    tries.iter().map(|outcome| outcome.backend().unwrap_or("nobody").to_owned()).collect()
                });
            }
        }
        Self { outcomes, pools }
    }

    pub fn backends(&self) -> BTreeSet<&str> {
        let members = self.pools.values().flatten().map(String::as_str);
        self.outcomes.iter().filter_map(Outcome::backend).chain(members).collect()
    }
}

/// The proxy is stopped while a batch connects. So it finds each client's bytes when it accepts, and a short
/// timeout in the file never takes a client that was slow to send for a silent one.
fn send(proxy: &Process, probes: &[Probe]) -> Vec<Outcome> {
    let batches = probes.chunks(BATCH).map(|batch| {
        let streams = proxy.while_stopped(|| Vec::from_iter(batch.iter().map(open)));
        batch.iter().zip(streams).map(|(probe, stream)| stream.map_or(Outcome::Refused, |it| hear(probe, it)))
    });
    batches.flatten().collect()
}

/// `None` if nothing listens, as when a partial import leaves a listener out.
fn open(probe: &Probe) -> Option<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((probe.peer(), 0)).into()).unwrap();
    match socket.connect_timeout(&probe.listener.into(), PATIENCE) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return None,
        result => result.unwrap(),
    }
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    // It ends in a reset, so that no port lingers however many seeds are played.
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    socket.send(&probe.bytes()).unwrap();
    Some(socket)
}

fn hear(probe: &Probe, socket: Socket) -> Outcome {
    let mut answer = Vec::new();
    let mut chunk = [0; 1024];
    while !answer.windows(4).any(|window| window == b"\r\n\r\n") {
        match (&socket).read(&mut chunk) {
            Ok(0) => break,
            Ok(count) => {
                if probe.opening == Opening::Silence && answer.is_empty() {
                    // The backend needs some bytes to tell that no more PROXY headers will come.
                    let _ = socket.send(&Opening::Binary.bytes());
                }
                answer.extend(&chunk[..count]);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => break,
            Err(error) => panic!("neither an answer nor a close for {probe:?}: {error}"),
        }
    }
    parse(&String::from_utf8_lossy(&answer))
}

fn parse(answer: &str) -> Outcome {
    let values = |field| answer.lines().filter_map(move |line| line.strip_prefix(field)).map(str::to_owned);
    let status = answer.strip_prefix("HTTP/1.").and_then(|rest| rest.get(2..5)).unwrap_or_default();
    match values("backend: ").next() {
        Some(backend) => Outcome::Served { backend, headers: values("proxied: ").collect() },
        None if status == "200" => Outcome::Cut,
        None if status.starts_with("30") => Outcome::Redirected,
        None => Outcome::Refused,
    }
}
