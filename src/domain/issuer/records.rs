//! What is stored about issuance, as JSON.

use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::reconcile::Attempts;
use crate::domain::store::{Annotation, Store, StoreKey, in_background};
use crate::pki::Fingerprint;

/// Who issued a stored certificate, and when.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateOrigin {
    /// An ACME directory's URL, or the fingerprint of the built-in CA.
    pub issuer: String,
    pub issued_at: Timestamp,
    /// The workload has the key, and we don't.
    pub from_request: bool,
    pub predecessors: Vec<Fingerprint>,
}

/// The failed ACME orders of one slot. A change to what is asked for starts the count again.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub subject: String,
    #[serde(flatten)]
    pub attempts: Attempts,
}

/// The last ACME order of one slot. It is a file of its own, so that the first release can still read [`Orders`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastTry {
    /// A digest of the issuer's settings.
    pub settings: Fingerprint,
    pub at: Timestamp,
    /// The same time as in the [`Orders`] that this try goes with.
    pub retry_at: Timestamp,
}

/// An ACME order whose certificate isn't in its slot yet.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenOrder {
    /// What the order is for, as in [`Orders`].
    pub subject: String,
    /// The private key in PEM, unless the workload keeps it.
    pub key: Option<String>,
    /// Set once the order is placed.
    pub url: Option<String>,
    pub profile: Option<String>,
    /// Set once the certificate is fetched.
    pub chain: Option<String>,
    pub saved_at: Timestamp,
}

impl OpenOrder {
    pub async fn save(&mut self, store: &Arc<dyn Store>, slot: &StoreKey) -> io::Result<()> {
        self.saved_at = Timestamp::now();
        let note = serde_json::to_vec(self)?;
        in_background(store, slot, |store, slot| store.annotate(slot, Annotation::Order, Some(note))).await
    }

    pub async fn forget(store: &Arc<dyn Store>, slot: &StoreKey) -> io::Result<()> {
        in_background(store, slot, |store, slot| store.annotate(slot, Annotation::Order, None)).await
    }
}

/// A Domain that is still there tries again when its time comes, so an old note is of one that has gone.
#[cfg(feature = "kubernetes")]
pub fn is_forgotten(note: &[u8]) -> bool {
    let is_older = |time: Timestamp, hours| {
        Timestamp::now().duration_since(time) > jiff::SignedDuration::from_hours(hours)
    };
    serde_json::from_slice(note).is_ok_and(|note: Orders| is_older(note.attempts.retry_at, 1))
        || serde_json::from_slice(note).is_ok_and(|note: LastTry| is_older(note.retry_at, 1))
        // Longer than the longest back-off, and than CAs keep an order.
        || serde_json::from_slice(note).is_ok_and(|note: OpenOrder| is_older(note.saved_at, 30 * 24))
}
