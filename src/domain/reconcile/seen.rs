//! What the reconciler is told of the world.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Pair;
use crate::pki::{Certificate, Fingerprint};

/// What is known of a Domain at one moment.
#[derive(Clone, Debug)]
pub struct Seen {
    pub certificate: Holding,
    /// Only with enforced mTLS.
    pub identity: Option<Holding>,
    /// The last round of probes of the endpoints as they are now.
    pub probes: Option<Probes>,
    /// Since when the certificate or the endpoints have been as they are.
    pub changed_at: Timestamp,
}

/// One pair, and the means to replace it.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    /// Where it is, for people.
    pub place: String,
    /// The stored certificate, if it is for this name and from this issuer.
    pub current: Option<Issued>,
    /// Why no new one can be had.
    pub obstacle: Option<Obstacle>,
    /// The workload has asked for a certificate for another key.
    pub new_key_requested: bool,
    pub attempts: Option<Attempts>,
    /// Whoever needs the pair hasn't been given it, and why not if that was tried.
    pub undelivered: Option<Option<Attempts>>,
}

#[derive(Clone, Debug)]
pub struct Issued {
    pub certificate: Certificate,
    pub issued_at: Timestamp,
    /// Earlier certificates of this Domain, which a workload may still be serving.
    pub predecessors: Vec<Fingerprint>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// Nobody has said who issues.
    NoIssuer(String),
    /// Somebody else issues, or is to write.
    Elsewhere(String),
    Broken(String),
}

/// Failed tries in a row. It is stored for ACME orders, so that a restart doesn't forget them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempts {
    pub failures: u32,
    pub retry_at: Timestamp,
    /// `None` for one that is under way, or was when the process ended.
    pub error: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Probes {
    pub at: Timestamp,
    pub results: Vec<(SocketAddr, Result<Handshake, String>)>,
}

#[derive(Clone, Debug)]
pub struct Handshake {
    pub certificate: Certificate,
    /// It asked for a client certificate, and refused to go on without one.
    pub demands_identity: bool,
}

impl Seen {
    pub fn holding(&self, pair: Pair) -> Option<&Holding> {
        match pair {
            Pair::Certificate => Some(&self.certificate),
            Pair::Identity => self.identity.as_ref(),
        }
    }

    pub fn has_broken_pair(&self) -> bool {
        let mut holdings = [&self.certificate].into_iter().chain(&self.identity);
        holdings.any(|holding| matches!(holding.obstacle, Some(Obstacle::Broken(_))))
    }
}

impl Probes {
    pub fn all_demand_identity(&self) -> bool {
        self.results
            .iter()
            .all(|(_, result)| result.as_ref().is_ok_and(|handshake| handshake.demands_identity))
    }
}
