//! Where clients connect, and the names they ask for.

use std::borrow::Cow;
use std::net::SocketAddr;

use rand::seq::SliceRandom;

use crate::names::{Answers, DECLARED};

/// With probes, one connection in this many is one.
const PROBE_PERIOD: u64 = 4;

pub struct Target {
    pub address: SocketAddr,
    pub names: Names,
    /// Whether some connections are probes, which ask for [`DECLARED`]. Only those are timed then.
    pub has_probes: bool,
    connections: u64,
}

pub enum Names {
    /// Used in turn, so that a large route table is met with cold caches, as in real traffic. It must not be empty.
    Listed(Vec<String>),
    /// A new one for each connection.
    New(Answers),
}

impl Target {
    /// `names` must not be empty.
    pub fn new(address: SocketAddr, mut names: Vec<String>) -> Self {
        names.shuffle(&mut rand::rng());
        Self { address, names: Names::Listed(names), has_probes: false, connections: 0 }
    }

    /// A number for a new connection, which picks its name, its hello's random bytes and its place in the pattern.
    pub fn next_seed(&mut self) -> u64 {
        self.connections += 1;
        self.connections
    }

    pub fn connections(&self) -> u64 {
        self.connections
    }

    pub fn name(&self, seed: u64) -> Cow<'_, str> {
        match &self.names {
            _ if self.is_probe(seed) => DECLARED.into(),
            Names::Listed(names) => names[seed as usize % names.len()].as_str().into(),
            Names::New(answers) => answers.name(seed).into(),
        }
    }

    pub fn is_timed(&self, seed: u64) -> bool {
        !self.has_probes || self.is_probe(seed)
    }

    fn is_probe(&self, seed: u64) -> bool {
        self.has_probes && seed.is_multiple_of(PROBE_PERIOD)
    }
}
