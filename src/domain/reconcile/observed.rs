//! What the reconciler is told of the world.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Address;
use crate::pki::{Certificate, Fingerprint};

/// Which of a Domain's two certificates is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CertificateKind {
    /// The one that its workload serves for the host.
    Certificate,
    /// The SPIFFE identity that enforced mTLS adds.
    Identity,
}

/// What is known of a Domain at one moment.
#[derive(Clone, Debug)]
pub struct Observed {
    pub certificate: CertificateState,
    /// A Domain has an identity only with enforced mTLS.
    pub identity: Option<CertificateState>,
    /// The last round of probes of the endpoints as they are now.
    pub probes: Option<Probes>,
    /// Since when the certificate or the endpoints have been as they are.
    pub changed_at: Timestamp,
}

/// One stored certificate, and how its issuance and delivery stand.
#[derive(Clone, Debug, Default)]
pub struct CertificateState {
    /// Where it is stored, for messages.
    pub place: String,
    /// The stored certificate, if it is for this name and from this issuer.
    pub current: Option<Issued>,
    /// Why this process can't issue a new one.
    pub blocker: Option<Blocker>,
    /// The workload has asked for a certificate for another key.
    pub new_key_requested: bool,
    pub attempts: Option<Attempts>,
    /// When `attempts` was stored, if that is known.
    pub tried_at: Option<Timestamp>,
    /// The built-in CA issues it, so its dates come from this machine's clock.
    pub is_builtin: bool,
    /// Set while there is an ACME server to ask about the stored certificate.
    pub advice: Option<RenewalAdvice>,
    /// Set while delivery is due, with the failed tries if there were any.
    pub undelivered: Option<Option<Attempts>>,
}

#[derive(Clone, Debug)]
pub struct Issued {
    pub certificate: Certificate,
    pub issued_at: Timestamp,
    /// Earlier certificates of this Domain, which a workload may still be serving.
    pub predecessors: Vec<Fingerprint>,
}

/// What an ACME server has said of a certificate's renewal.
#[derive(Clone, Copy, Debug)]
pub struct RenewalAdvice {
    pub renew_at: Option<Timestamp>,
    /// When to ask again.
    pub ask_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Blocker {
    /// No issuer is configured.
    NoIssuer(String),
    /// Another process or a person issues the certificate.
    External(String),
    /// Stored files can't be read or used until someone fixes them.
    Broken(String),
    /// The built-in CA's own validity hasn't begun.
    EarlyAuthority(String),
}

/// Failed tries in a row. It is stored for ACME orders, so that a restart doesn't forget them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempts {
    pub failures: u32,
    pub retry_at: Timestamp,
    /// `None` for a try that is under way, or was when the process ended.
    pub error: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Probes {
    pub at: Timestamp,
    /// Each endpoint's handshake, or why it completed none. That text may be the endpoint's, so it is escaped.
    pub results: Vec<(Address, Result<ProbeHandshake, String>)>,
}

#[derive(Clone, Debug)]
pub struct ProbeHandshake {
    pub certificate: Certificate,
    pub clients: ClientCheck,
}

/// What an endpoint does with a client that has no certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClientCheck {
    /// It asks for one, and refuses with an alert.
    Demands,
    NeverAsks,
    /// It asks, and then answers all the same.
    ServesAnybody,
    /// It asks, finishes the handshake, and gives a request this status.
    RefusesInHttp(u16),
    /// It asks, and then neither refuses with an alert nor answers.
    Unproven,
}

impl ProbeHandshake {
    pub fn demands_identity(&self) -> bool {
        self.clients == ClientCheck::Demands
    }
}

impl Observed {
    pub fn state(&self, kind: CertificateKind) -> Option<&CertificateState> {
        match kind {
            CertificateKind::Certificate => Some(&self.certificate),
            CertificateKind::Identity => self.identity.as_ref(),
        }
    }

    pub fn has_broken_certificate(&self) -> bool {
        let mut states = [&self.certificate].into_iter().chain(&self.identity);
        states.any(|state| matches!(state.blocker, Some(Blocker::Broken(_) | Blocker::EarlyAuthority(_))))
    }
}

impl Probes {
    pub fn all_demand_identity(&self) -> bool {
        self.results.iter().all(|(_, result)| result.as_ref().is_ok_and(ProbeHandshake::demands_identity))
    }
}
