//! Gets a new pair from the built-in CA or by ACME, and stores it.

mod acme;
mod acme_client;
pub mod builtin;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::acme::{Acme, AcmeSettings};
use super::reconcile::Attempts;
use super::store::{CA_CERTIFICATE, CERTIFICATE, Files, KEY, Note, ORIGIN, Slot, Store};
use crate::model::hostname::Hostname;
use crate::pki::tls;
use crate::pki::{Authority, Certificate, Fingerprint, Request, Subject};
use crate::sys::task::blocking;

const HOST_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
const IDENTITY_LIFETIME: Duration = Duration::from_secs(720 * 3600);
/// Seconds after each failed order in a row. Five fit in the first hour, which is Let's Encrypt's limit.
const ORDER_BACK_OFF: [u64; 6] = [10, 60, 300, 1800, 7200, 21_600];
/// How many earlier certificates a workload may still be serving.
const PREDECESSORS: usize = 20;

/// Stored with each pair.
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

pub enum Issuer {
    Builtin(Subject),
    Acme(Arc<Acme>, Hostname),
}

/// All that issuing one pair takes.
pub struct Job {
    pub slot: Slot,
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

    pub async fn run(self, store: Arc<dyn Store>) -> Result<(), String> {
        let key = self.request.is_none().then(tls::new_key).transpose().map_err(|error| error.to_string())?;
        let (Issuer::Acme(acme, host), slot) = (&self.issuer, self.slot.clone()) else {
            return blocking(move || self.sign_here(&*store, key)).await;
        };
        let request = match (&self.request, &key) {
            (None, Some(key)) => Request::new(host, key).map_err(|error| error.to_string())?,
            (request, _) => request.clone().ok_or("there is no key")?,
        };
        let subject = Self::order_subject(acme, host, self.request.as_ref());
        let pause =
            Duration::from_secs(ORDER_BACK_OFF[(self.failures as usize).min(ORDER_BACK_OFF.len() - 1)]);
        let record = |error: Option<String>, not_before: Option<Timestamp>| {
            let attempts = Attempts {
                failures: self.failures + 1,
                retry_at: (Timestamp::now() + pause).max(not_before.unwrap_or_default()),
                error,
            };
            let (store, slot, note) = (
                store.clone(),
                slot.clone(),
                serde_json::to_vec(&Orders { subject: subject.clone(), attempts }).ok(),
            );
            blocking(move || {
                store
                    .set_note(&slot, Note::Attempts, note)
                    .map_err(|error| format!("can't record the order: {error}"))
            })
        };
        let _turn = acme.turn().await;
        // An order counts as failed until it has succeeded, so that a crash loop backs off too.
        record(None, None).await?;
        let (error, not_before) = match acme.order(host, &request, &store).await {
            Err(failure) => failure,
            Ok(chain) => {
                let files = self.files(chain, key.as_ref(), acme.directory().to_owned());
                let (store, slot) = (store.clone(), slot.clone());
                let keep = move || {
                    store
                        .write(&slot, files?)
                        .and_then(|()| store.set_note(&slot, Note::Attempts, None))
                        .map_err(cannot_store)
                };
                match blocking(keep).await {
                    Ok(()) => return Ok(()),
                    Err(error) => (error, None),
                }
            }
        };
        record(Some(error), not_before).await
    }

    fn sign_here(&self, store: &dyn Store, key: Option<rcgen::KeyPair>) -> Result<(), String> {
        let Issuer::Builtin(subject) = &self.issuer else { return Ok(()) };
        let authority: Authority = builtin::open_or_create(store)?;
        let public_key = key.as_ref().map(rcgen::PublicKeyData::subject_public_key_info);
        let public_key =
            public_key.or_else(|| Some(self.request.as_ref()?.public_key.clone())).unwrap_or_default();
        let lifetime = if matches!(subject, Subject::Host(_)) { HOST_LIFETIME } else { IDENTITY_LIFETIME };
        let chain = authority.sign(subject, &public_key, lifetime, Timestamp::now())?;
        let mut files =
            self.files(chain, key.as_ref(), authority.certificate.fingerprint.as_str().to_owned())?;
        files.insert(CA_CERTIFICATE.to_owned(), authority.pem.into());
        store.write(&self.slot, files).map_err(cannot_store)
    }

    /// Refuses a certificate that isn't what was asked for, which would be ordered again at once.
    fn files(&self, chain: String, key: Option<&rcgen::KeyPair>, issuer: String) -> Result<Files, String> {
        let (now, certificate) = (Timestamp::now(), Certificate::from_pem(chain.as_bytes())?);
        let asked_key = key.map(|key| Fingerprint::of(&rcgen::PublicKeyData::subject_public_key_info(key)));
        let asked_key = asked_key.or_else(|| self.request.as_ref().map(Request::key_fingerprint));
        let wrong_name = matches!(&self.issuer, Issuer::Acme(_, host) if !certificate.covers(host));
        if wrong_name || Some(&certificate.public_key) != asked_key.as_ref() || certificate.not_after <= now {
            return Err(
                "the CA's certificate is for another name or key, or has expired; check this machine's clock"
                    .to_owned(),
            );
        }
        let predecessors = self.predecessors.iter().take(PREDECESSORS).cloned().collect();
        let origin =
            serde_json::to_vec(&Origin { issuer, issued_at: now, from_request: key.is_none(), predecessors })
                .unwrap_or_default();
        let files = [
            (CERTIFICATE, Some(chain.into())),
            (KEY, key.map(|key| key.serialize_pem().into())),
            (ORIGIN, Some(origin)),
        ];
        Ok(files.into_iter().filter_map(|(name, content)| Some((name.to_owned(), content?))).collect())
    }
}

fn cannot_store(error: std::io::Error) -> String {
    format!("can't store the certificate: {error}")
}
