//! Issues one certificate, checks it, and stores it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use instant_acme::CertificateIdentifier;
use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData};

use super::acme::Acme;
use super::acme_error::OrderError;
use super::acme_order::Wanted;
use super::builtin::{self, CaError};
use super::records::{CertificateOrigin, LastTry, OpenOrder, Orders};
use crate::domain::reconcile::Attempts;
use crate::domain::store::{
    Annotation, CA_CERTIFICATE, CERTIFICATE, Files, KEY, ORIGIN, Store, StoreKey, in_background,
};
use crate::model::hostname::Hostname;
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
    Ca(#[from] CaError),
    #[error(transparent)]
    Signing(#[from] AuthorityError),
    #[error(transparent)]
    Order(#[from] OrderError),
    #[error(transparent)]
    Unreadable(#[from] CertificateError),
    #[error("the CA's certificate is for another name or key, or has expired; check this machine's clock")]
    NotAsRequested,
    #[error("can't record the order: {0}")]
    Record(io::Error),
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
    pub slot: StoreKey,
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
        format!("{host} from {}{}", acme.directory(), key.unwrap_or_default())
    }

    /// A failed ACME order is no error here: it is recorded in the store, with its back-off.
    pub async fn run(self, store: Arc<dyn Store>) -> Result<(), IssueError> {
        if self.request.is_none() {
            let store = store.clone();
            blocking(move || store.check_key_access()).await.map_err(IssueError::KeyAccess)?;
        }
        match self.issuer.clone() {
            Issuer::Builtin(subject) => {
                blocking(move || self.sign(&subject, &self.new_key()?, &*store)).await
            }
            Issuer::Acme(acme, host) => self.order_with_back_off(&acme, &host, &store).await,
        }
    }

    fn new_key(&self) -> Result<SubjectKey, rcgen::Error> {
        Ok(match &self.request {
            Some(request) => SubjectKey::Requested(request.clone()),
            None => SubjectKey::Generated(Box::new(tls::new_key()?)),
        })
    }

    fn sign(&self, subject: &Subject, key: &SubjectKey, store: &dyn Store) -> Result<(), IssueError> {
        let authority = builtin::open_or_create(store)?;
        let lifetime = if matches!(subject, Subject::Host(_)) { HOST_LIFETIME } else { IDENTITY_LIFETIME };
        let chain = authority.sign(subject, &key.public_key(), lifetime, Timestamp::now())?;
        let mut files = self.files(chain, key, authority.certificate.fingerprint.as_str().to_owned())?;
        files.insert(CA_CERTIFICATE.to_owned(), authority.pem.into());
        store.write(&self.slot, files).map_err(IssueError::Store)
    }

    /// Once the certificate is in the open order's record, storing it is tried without the CA and its back-off.
    async fn order_with_back_off(
        &self,
        acme: &Acme,
        host: &Hostname,
        store: &Arc<dyn Store>,
    ) -> Result<(), IssueError> {
        let _permit = acme.permit().await;
        let subject = Self::order_subject(acme, host, self.request.as_ref());
        let (mut open, key) = self.open_order(&subject, &**store)?;
        let chain = match open.chain.clone() {
            Some(chain) => chain,
            None => {
                // An order counts as failed until it has succeeded, so that a crash loop backs off too.
                self.record_attempt(acme, subject.clone(), None, store).await?;
                let request = key.request(host)?;
                let wanted =
                    Wanted { slot: &self.slot, host, request: &request, replaces: self.replaces.as_ref() };
                let chain = match acme.order(&wanted, &mut open, store).await {
                    Ok(chain) => chain,
                    Err(error) => return self.record_attempt(acme, subject, Some(error.into()), store).await,
                };
                // An answer that is no certificate may have been garbled on its way, and is fetched again.
                if let Err(error) = Certificate::from_pem(chain.as_bytes()) {
                    return self.record_attempt(acme, subject, Some(error.into()), store).await;
                }
                open.chain = Some(chain.clone());
                open.save(store, &self.slot).await.map_err(IssueError::Record)?;
                chain
            }
        };
        match self.files(chain, &key, acme.directory().to_owned()) {
            Ok(files) => {
                let saved = in_background(store, &self.slot, |store, slot| {
                    store.annotate(slot, Annotation::Attempts, None)?;
                    store.annotate(slot, Annotation::LastTry, None)?;
                    store.write(slot, files)?;
                    store.annotate(slot, Annotation::Order, None)
                });
                saved.await.map_err(IssueError::Store)
            }
            Err(error) => {
                OpenOrder::forget(store, &self.slot).await.map_err(IssueError::Record)?;
                self.record_attempt(acme, subject, Some(error), store).await
            }
        }
    }

    /// The order that an earlier try left, with its key; else one that is yet to be placed.
    fn open_order(&self, subject: &str, store: &dyn Store) -> Result<(OpenOrder, SubjectKey), IssueError> {
        let damaged = || IssueError::DamagedOrder { place: store.place(&self.slot) };
        let note = store.annotation(&self.slot, Annotation::Order).map_err(IssueError::Record)?;
        let open: Option<OpenOrder> =
            note.map(|note| serde_json::from_slice(&note)).transpose().map_err(|_| damaged())?;
        // A kill may have left the record of a certificate that was stored.
        let is_spent = |open: &OpenOrder| {
            let fetched = open.chain.as_ref().and_then(|chain| Certificate::from_pem(chain.as_bytes()).ok());
            fetched.is_some_and(|fetched| self.predecessors.contains(&fetched.fingerprint))
        };
        if let Some(open) = open.filter(|open| open.subject == subject && !is_spent(open)) {
            let key = match (&self.request, open.key.as_deref().map(KeyPair::from_pem)) {
                (Some(request), _) => SubjectKey::Requested(request.clone()),
                (None, Some(Ok(key))) => SubjectKey::Generated(Box::new(key)),
                (None, _) => return Err(damaged()),
            };
            return Ok((open, key));
        }
        let key = self.new_key()?;
        let open = OpenOrder {
            subject: subject.to_owned(),
            key: key.private_pem(),
            url: None,
            profile: None,
            chain: None,
            saved_at: Timestamp::now(),
        };
        Ok((open, key))
    }

    async fn record_attempt(
        &self,
        acme: &Acme,
        subject: String,
        error: Option<IssueError>,
        store: &Arc<dyn Store>,
    ) -> Result<(), IssueError> {
        let pause =
            Duration::from_secs(ORDER_BACK_OFF[(self.failures as usize).min(ORDER_BACK_OFF.len() - 1)]);
        let retry_after = match &error {
            Some(IssueError::Order(error)) => error.retry_after(),
            _ => None,
        };
        let at = Timestamp::now();
        let retry_at = at + pause.max(retry_after.unwrap_or_default());
        let last_try = LastTry { settings: acme.settings_digest().clone(), at, retry_at };
        let error = error.map(|error| error.to_string());
        let attempts = Attempts { failures: self.failures.saturating_add(1), retry_at, error };
        let recorded = in_background(store, &self.slot, move |store, slot| {
            store.annotate(slot, Annotation::LastTry, Some(serde_json::to_vec(&last_try)?))?;
            store.annotate(
                slot,
                Annotation::Attempts,
                Some(serde_json::to_vec(&Orders { subject, attempts })?),
            )
        });
        recorded.await.map_err(IssueError::Record)
    }

    /// Refuses a certificate that isn't what was asked for, which would be ordered again at once.
    fn files(&self, chain: String, key: &SubjectKey, issuer: String) -> Result<Files, IssueError> {
        let now = Timestamp::now();
        let certificate = Certificate::from_pem(chain.as_bytes())?;
        let wrong_name = matches!(&self.issuer, Issuer::Acme(_, host) if !certificate.covers(host));
        let wrong_key = certificate.public_key != Fingerprint::of(&key.public_key());
        if wrong_name || wrong_key || certificate.not_after <= now {
            return Err(IssueError::NotAsRequested);
        }
        let origin = CertificateOrigin {
            issuer,
            issued_at: now,
            from_request: matches!(key, SubjectKey::Requested(_)),
            predecessors: self.predecessors.iter().take(PREDECESSORS).cloned().collect(),
        };
        let mut files = Files::from([
            (CERTIFICATE.to_owned(), chain.into()),
            (ORIGIN.to_owned(), serde_json::to_vec(&origin).unwrap_or_default()),
        ]);
        files.extend(key.private_pem().map(|pem| (KEY.to_owned(), pem.into())));
        Ok(files)
    }
}

/// The key that a certificate is issued for.
enum SubjectKey {
    Generated(Box<KeyPair>),
    /// The workload keeps the private key, and has sent a signing request.
    Requested(SigningRequest),
}

impl SubjectKey {
    /// The SubjectPublicKeyInfo, in DER.
    fn public_key(&self) -> Vec<u8> {
        match self {
            Self::Generated(key) => key.subject_public_key_info(),
            Self::Requested(request) => request.public_key.clone(),
        }
    }

    fn private_pem(&self) -> Option<String> {
        match self {
            Self::Generated(key) => Some(key.serialize_pem()),
            Self::Requested(_) => None,
        }
    }

    fn request(&self, host: &Hostname) -> Result<SigningRequest, rcgen::Error> {
        match self {
            Self::Generated(key) => SigningRequest::new(host, key),
            Self::Requested(request) => Ok(request.clone()),
        }
    }
}
