//! Where clients connect, and the names they ask for.

use std::net::SocketAddr;

use rand::seq::SliceRandom;

pub struct Target {
    pub address: SocketAddr,
    /// Used in turn, so that a large route table is met with cold caches, as in real traffic.
    names: Vec<String>,
    connections: u64,
}

impl Target {
    /// `names` must not be empty.
    pub fn new(address: SocketAddr, mut names: Vec<String>) -> Self {
        names.shuffle(&mut rand::rng());
        Self { address, names, connections: 0 }
    }

    pub fn name_count(&self) -> usize {
        self.names.len()
    }

    /// A number for a new connection, which picks its name and its place in the pattern.
    pub fn next_seed(&mut self) -> u64 {
        self.connections += 1;
        self.connections
    }

    pub fn name(&self, seed: u64) -> &str {
        &self.names[seed as usize % self.names.len()]
    }
}
