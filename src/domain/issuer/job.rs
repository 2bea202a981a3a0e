//! Issues one certificate, checks it, and stores it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData};

use super::acme::{Acme, OrderError};
use super::builtin::{self, CaError};
use super::records::{Orders, Origin};
use crate::domain::reconcile::Attempts;
use crate::domain::store::{Annotation, CA_CERTIFICATE, CERTIFICATE, Files, KEY, ORIGIN, Store, StoreKey};
use crate::model::hostname::Hostname;
use crate::pki::{AuthorityError, Certificate, CertificateError, Fingerprint, Request, Subject, tls};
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
    Order(#[from] Box<OrderError>),
    #[error(transparent)]
    Unreadable(#[from] CertificateError),
    #[error("the CA's certificate is for another name or key, or has expired; check this machine's clock")]
    NotAsRequested,
    #[error("can't record the order: {0}")]
    Record(io::Error),
    #[error("can't store the certificate: {0}")]
    Store(io::Error),
}

#[derive(Clone)]
pub enum Issuer {
    Builtin(Subject),
    Acme(Arc<Acme>, Hostname),
}

/// Everything that is needed to issue one certificate.
pub struct Job {
    pub slot: StoreKey,
    pub issuer: Issuer,
    pub request: Option<Request>,
    /// The stored certificate that this is to replace, and those before it, newest first.
    pub predecessors: Vec<Fingerprint>,
    pub failures: u32,
}

impl Job {
    /// What an order is for, as [`Orders`] records it.
    pub fn order_subject(acme: &Acme, host: &Hostname, request: Option<&Request>) -> String {
        let key = request.map(|request| format!(" for the key {}", request.key_fingerprint().as_str()));
        format!("{host} from {}{}", acme.directory(), key.unwrap_or_default())
    }

    /// A failed ACME order is no error here: it is recorded in the store, with its back-off.
    pub async fn run(self, store: Arc<dyn Store>) -> Result<(), IssueError> {
        let key = match &self.request {
            Some(request) => SubjectKey::Requested(request.clone()),
            None => SubjectKey::Generated(Box::new(tls::new_key()?)),
        };
        match self.issuer.clone() {
            Issuer::Builtin(subject) => blocking(move || self.sign(&subject, &key, &*store)).await,
            Issuer::Acme(acme, host) => self.order_with_back_off(&acme, &host, &key, &store).await,
        }
    }

    fn sign(&self, subject: &Subject, key: &SubjectKey, store: &dyn Store) -> Result<(), IssueError> {
        let authority = builtin::open_or_create(store)?;
        let lifetime = if matches!(subject, Subject::Host(_)) { HOST_LIFETIME } else { IDENTITY_LIFETIME };
        let chain = authority.sign(subject, &key.public_key(), lifetime, Timestamp::now())?;
        let mut files = self.files(chain, key, authority.certificate.fingerprint.as_str().to_owned())?;
        files.insert(CA_CERTIFICATE.to_owned(), authority.pem.into());
        store.write(&self.slot, files).map_err(IssueError::Store)
    }

    async fn order_with_back_off(
        &self,
        acme: &Acme,
        host: &Hostname,
        key: &SubjectKey,
        store: &Arc<dyn Store>,
    ) -> Result<(), IssueError> {
        let subject = Self::order_subject(acme, host, self.request.as_ref());
        let _permit = acme.permit().await;
        // An order counts as failed until it has succeeded, so that a crash loop backs off too.
        self.record_attempt(subject.clone(), None, store).await?;
        match self.order(acme, host, key, store).await {
            Ok(()) => Ok(()),
            Err(error) => self.record_attempt(subject, Some(error), store).await,
        }
    }

    async fn order(
        &self,
        acme: &Acme,
        host: &Hostname,
        key: &SubjectKey,
        store: &Arc<dyn Store>,
    ) -> Result<(), IssueError> {
        let chain = acme.order(host, &key.request(host)?, store).await?;
        let files = self.files(chain, key, acme.directory().to_owned())?;
        let (store, slot) = (store.clone(), self.slot.clone());
        let save = move || {
            store.write(&slot, files)?;
            store.annotate(&slot, Annotation::Attempts, None)
        };
        blocking(save).await.map_err(IssueError::Store)
    }

    async fn record_attempt(
        &self,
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
        let attempts = Attempts {
            failures: self.failures.saturating_add(1),
            retry_at: (Timestamp::now() + pause).max(retry_after.unwrap_or_default()),
            error: error.map(|error| error.to_string()),
        };
        let note = serde_json::to_vec(&Orders { subject, attempts }).ok();
        let (store, slot) = (store.clone(), self.slot.clone());
        blocking(move || store.annotate(&slot, Annotation::Attempts, note)).await.map_err(IssueError::Record)
    }

    /// Refuses a certificate that isn't what was asked for, which would be ordered again at once.
    fn files(&self, chain: String, key: &SubjectKey, issuer: String) -> Result<Files, IssueError> {
        let (now, certificate) = (Timestamp::now(), Certificate::from_pem(chain.as_bytes())?);
        let wrong_name = matches!(&self.issuer, Issuer::Acme(_, host) if !certificate.covers(host));
        let wrong_key = certificate.public_key != Fingerprint::of(&key.public_key());
        if wrong_name || wrong_key || certificate.not_after <= now {
            return Err(IssueError::NotAsRequested);
        }
        let origin = Origin {
            issuer,
            issued_at: now,
            from_request: matches!(key, SubjectKey::Requested(_)),
            predecessors: self.predecessors.iter().take(PREDECESSORS).cloned().collect(),
        };
        let mut files = Files::from([
            (CERTIFICATE.to_owned(), chain.into()),
            (ORIGIN.to_owned(), serde_json::to_vec(&origin).unwrap_or_default()),
        ]);
        if let SubjectKey::Generated(key) = key {
            files.insert(KEY.to_owned(), key.serialize_pem().into());
        }
        Ok(files)
    }
}

/// The key that a certificate is issued for.
enum SubjectKey {
    Generated(Box<KeyPair>),
    /// The workload keeps the private key, and has sent a signing request.
    Requested(Request),
}

impl SubjectKey {
    /// The SubjectPublicKeyInfo, in DER.
    fn public_key(&self) -> Vec<u8> {
        match self {
            Self::Generated(key) => key.subject_public_key_info(),
            Self::Requested(request) => request.public_key.clone(),
        }
    }

    fn request(&self, host: &Hostname) -> Result<Request, rcgen::Error> {
        match self {
            Self::Generated(key) => Request::new(host, key),
            Self::Requested(request) => Ok(request.clone()),
        }
    }
}
