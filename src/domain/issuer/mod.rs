//! Gets one certificate from the built-in CA or by ACME, checks it, and stores it.

mod acme;
mod acme_client;
pub mod builtin;
mod renewal_info;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use instant_acme::CertificateIdentifier;
use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData};
use serde::{Deserialize, Serialize};

pub use self::acme::Acme;
use self::acme::{OpenOrder, OrderError, OrderRun};
use self::acme_client::AcmeClient;
pub use self::acme_client::{AcmeSettings, Binding, Proxy};
pub use self::renewal_info::identifier;
use super::reconcile::Attempts;
use super::store::{Annotation, CA_CERTIFICATE, CERTIFICATE, Files, KEY, ORIGIN, Slot};
use crate::model::Hostname;
use crate::pki::{AuthorityError, Certificate, CertificateError, Fingerprint, SigningRequest, Subject, tls};
use crate::sys::task::blocking;

const HOST_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
const IDENTITY_LIFETIME: Duration = Duration::from_secs(720 * 3600);
/// Seconds after each failed order in a row. Five fit in the first hour, which is Let's Encrypt's limit.
const ORDER_BACK_OFF: [u64; 6] = [10, 60, 300, 1800, 7200, 21_600];
/// How many earlier certificates a workload may still be serving.
const PREDECESSORS: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum IssueError {
    #[error(transparent)]
    Key(#[from] rcgen::Error),
    #[error(transparent)]
    Ca(#[from] builtin::CaError),
    #[error(transparent)]
    Signing(#[from] AuthorityError),
    #[error(transparent)]
    Order(#[from] OrderError),
    #[error(transparent)]
    Unreadable(#[from] CertificateError),
    #[error("the CA's certificate is for another name or key, or has expired; check this machine's clock")]
    NotAsRequested,
    #[error("the record of the open order for {place} is damaged; remove its {}", Annotation::Order.name())]
    DamagedOrder { place: String },
    #[error(transparent)]
    KeyAccess(io::Error),
    #[error("can't store the certificate: {0}")]
    Store(io::Error),
}

#[derive(Clone)]
pub enum Issuer {
    Builtin(Subject),
    Acme(Arc<Acme>, Hostname),
}

/// Everything that is needed to issue one certificate.
pub struct IssueJob {
    pub slot: Slot,
    pub issuer: Issuer,
    pub request: Option<SigningRequest>,
    /// The stored certificate that this is to replace, and those before it, newest first.
    pub predecessors: Vec<Fingerprint>,
    /// What an ACME server knows the stored certificate by, if it issued that.
    pub replaces: Option<CertificateIdentifier<'static>>,
    pub failures: u32,
}

impl IssueJob {
    /// What an order is for, as [`Orders`] records it.
    pub fn order_subject(acme: &Acme, host: &Hostname, request: Option<&SigningRequest>) -> String {
        let key = request.map(|request| format!(" for the key {}", request.key_fingerprint().as_str()));
        format!("{host} from {}{}", acme.settings.directory, key.unwrap_or_default())
    }

    /// A failed ACME order is no error here: it is recorded in the store, with its back-off.
    pub async fn run(self) -> Result<(), IssueError> {
        if self.request.is_none() {
            self.slot.change(|store, _| store.check_key_access()).await.map_err(IssueError::KeyAccess)?;
        }
        match self.issuer.clone() {
            Issuer::Builtin(subject) => blocking(move || self.sign(&subject)).await,
            Issuer::Acme(acme, host) => self.order_with_back_off(&acme, &host).await,
        }
    }

    fn sign(&self, subject: &Subject) -> Result<(), IssueError> {
        let (public_key, key) = match &self.request {
            Some(request) => (request.public_key.clone(), None),
            None => tls::new_key().map(|key| (key.subject_public_key_info(), Some(key.serialize_pem())))?,
        };
        let authority = builtin::open_or_create(&*self.slot.store)?;
        let lifetime = if matches!(subject, Subject::Host(_)) { HOST_LIFETIME } else { IDENTITY_LIFETIME };
        let chain = authority.sign(subject, &public_key, lifetime, Timestamp::now())?;
        let mut files = self.files(chain, &public_key, key, authority.certificate.fingerprint.as_str())?;
        files.insert(CA_CERTIFICATE.to_owned(), authority.pem.into());
        self.slot.store.write(&self.slot.key, files).map_err(IssueError::Store)
    }

    /// Once the certificate is in the open order's record, storing it is tried without the CA and its back-off.
    async fn order_with_back_off(&self, acme: &Acme, host: &Hostname) -> Result<(), IssueError> {
        let _permit = acme.permits.acquire().await;
        let subject = Self::order_subject(acme, host, self.request.as_ref());
        let (mut open, request) = self.open_order(&subject, host)?;
        let chain = match open.chain.clone() {
            Some(chain) => chain,
            None => {
                // An order counts as failed until it has succeeded, so that a crash loop backs off too.
                self.record_attempt(acme, subject.clone(), None).await?;
                let fetched = async {
                    let client = AcmeClient::new(&acme.settings).map_err(OrderError::Io)?;
                    let replaces = self.replaces.as_ref();
                    let order =
                        OrderRun { acme, client, slot: &self.slot, host, request: &request, replaces };
                    let chain = order.run(&mut open).await?;
                    // An answer that is no certificate may have been garbled on its way, and is fetched again.
                    Certificate::from_pem(chain.as_bytes())?;
                    Ok::<_, IssueError>(chain)
                };
                let chain = match fetched.await {
                    Ok(chain) => chain,
                    Err(error) => return self.record_attempt(acme, subject, Some(error)).await,
                };
                open.chain = Some(chain.clone());
                open.save(&self.slot).await?;
                chain
            }
        };
        let key = open.key.filter(|_| self.request.is_none());
        match self.files(chain, &request.public_key, key, &acme.settings.directory) {
            Ok(files) => {
                let saved = self.slot.change(|store, key| {
                    store.annotate(key, Annotation::Attempts, None)?;
                    store.annotate(key, Annotation::LastTry, None)?;
                    store.write(key, files)?;
                    store.annotate(key, Annotation::Order, None)
                });
                saved.await.map_err(IssueError::Store)
            }
            Err(error) => {
                OpenOrder::forget(&self.slot).await?;
                self.record_attempt(acme, subject, Some(error)).await
            }
        }
    }

    /// The order that an earlier try left, or else one that is yet to be placed, with the request for its key.
    fn open_order(&self, subject: &str, host: &Hostname) -> Result<(OpenOrder, SigningRequest), IssueError> {
        let damaged = || IssueError::DamagedOrder { place: self.slot.place() };
        let note = self.slot.note(Annotation::Order).map_err(OrderError::Record)?;
        let open: Option<OpenOrder> =
            note.map(|note| serde_json::from_slice(&note)).transpose().map_err(|_| damaged())?;
        // A kill may have left the record of a certificate that was stored.
        let is_spent = |open: &OpenOrder| {
            let fetched = open.chain.as_ref().and_then(|chain| Certificate::from_pem(chain.as_bytes()).ok());
            fetched.is_some_and(|fetched| self.predecessors.contains(&fetched.fingerprint))
        };
        let open = match open {
            Some(open) if open.subject == subject && !is_spent(&open) => open,
            _ => OpenOrder {
                subject: subject.to_owned(),
                key: if self.request.is_none() { Some(tls::new_key()?.serialize_pem()) } else { None },
                ..OpenOrder::default()
            },
        };
        let request = match (&self.request, open.key.as_deref().map(KeyPair::from_pem)) {
            (Some(request), _) => request.clone(),
            (None, Some(Ok(key))) => SigningRequest::new(host, &key)?,
            (None, _) => return Err(damaged()),
        };
        Ok((open, request))
    }

    async fn record_attempt(
        &self,
        acme: &Acme,
        subject: String,
        error: Option<IssueError>,
    ) -> Result<(), IssueError> {
        let pause = ORDER_BACK_OFF[(self.failures as usize).min(ORDER_BACK_OFF.len() - 1)];
        let retry_after = match &error {
            Some(IssueError::Order(error)) => error.retry_after(),
            _ => None,
        };
        let at = Timestamp::now();
        let retry_at = at + Duration::from_secs(pause).max(retry_after.unwrap_or_default());
        let last_try = LastTry { settings: acme.settings_digest.clone(), at, retry_at };
        let error = error.map(|error| error.to_string());
        let attempts = Attempts { failures: self.failures.saturating_add(1), retry_at, error };
        let orders = Orders { subject, attempts };
        let recorded = self.slot.change(move |store, key| {
            store.annotate(key, Annotation::LastTry, Some(serde_json::to_vec(&last_try)?))?;
            store.annotate(key, Annotation::Attempts, Some(serde_json::to_vec(&orders)?))
        });
        Ok(recorded.await.map_err(OrderError::Record)?)
    }

    /// Refuses a certificate that isn't what was asked for, which would be ordered again at once.
    /// `key` is the private key in PEM, unless the workload keeps it.
    fn files(
        &self,
        chain: String,
        public_key: &[u8],
        key: Option<String>,
        issuer: &str,
    ) -> Result<Files, IssueError> {
        let now = Timestamp::now();
        let certificate = Certificate::from_pem(chain.as_bytes())?;
        let wrong_name = matches!(&self.issuer, Issuer::Acme(_, host) if !certificate.covers(host));
        let wrong_key = certificate.public_key != Fingerprint::of(public_key);
        if wrong_name || wrong_key || certificate.not_after <= now {
            return Err(IssueError::NotAsRequested);
        }
        let origin = CertificateOrigin {
            issuer: issuer.to_owned(),
            issued_at: now,
            from_request: key.is_none(),
            predecessors: self.predecessors.iter().take(PREDECESSORS).cloned().collect(),
        };
        let mut files = Files::from([
            (CERTIFICATE.to_owned(), chain.into()),
            (ORIGIN.to_owned(), serde_json::to_vec(&origin).unwrap_or_default()),
        ]);
        files.extend(key.map(|pem| (KEY.to_owned(), pem.into())));
        Ok(files)
    }
}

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

/// The last ACME order of one slot.  State format 1 has it in a file of its own, beside [`Orders`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastTry {
    /// A digest of the issuer's settings.
    pub settings: Fingerprint,
    pub at: Timestamp,
    /// The same time as in the [`Orders`] that this try goes with.
    pub retry_at: Timestamp,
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
