//! What is stored about issuance, as JSON.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::reconcile::Attempts;
use crate::pki::Fingerprint;

/// Stored with each certificate.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    /// An ACME directory's URL, or the fingerprint of the built-in CA.
    pub issuer: String,
    pub issued_at: Timestamp,
    /// The workload has the key, and we don't.
    pub from_request: bool,
    pub predecessors: Vec<Fingerprint>,
}

/// Stored for ACME orders. A change to what is asked for starts the count again.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub subject: String,
    #[serde(flatten)]
    pub attempts: Attempts,
}
