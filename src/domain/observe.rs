//! Reads a Domain's stored certificates, and works out how each would be replaced.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::issuer::builtin::{self, CaError};
use super::issuer::{Acme, CertificateOrigin, IssueJob, Issuer, LastTry, Orders, identifier};
use super::reconcile::{Blocker, CertificateKind, CertificateState, Issued};
use super::settings::DomainSettings;
use super::store::{Annotation, CERTIFICATE, Files, KEY, ORIGIN, REQUEST, Store, StoreKey};
use crate::model::hostname::Hostname;
use crate::model::{Domain, Strategy};
use crate::pki::{Certificate, CertificateError, RequestError, SigningRequest, Subject, spiffe_id};
use crate::sys::task::locked;

/// Why what is stored can't be used.
#[derive(Debug, thiserror::Error)]
enum StateError {
    #[error(transparent)]
    Store(#[from] io::Error),
    #[error(transparent)]
    Ca(#[from] CaError),
    #[error(
        "the certificate or key in {place} is damaged: {damage}; restore it, or remove {} to get a new one",
        CERTIFICATE
    )]
    Damaged { place: String, damage: SlotDamage },
    #[error("the {} in {place} is not signed: {why}; fix or remove it", REQUEST)]
    RequestRefused { place: String, why: RequestError },
    #[error("the {} of {place} is damaged; remove it", Annotation::Attempts.name())]
    DamagedAttempts { place: String },
}

#[derive(Debug, thiserror::Error)]
enum SlotDamage {
    #[error("{name}: {0}", name = CERTIFICATE)]
    Certificate(CertificateError),
    #[error("{name}: {0}", name = ORIGIN)]
    CertificateOrigin(serde_json::Error),
    #[error("{} is missing", KEY)]
    MissingKey,
    #[error(transparent)]
    Key(CertificateError),
}

#[derive(Debug, thiserror::Error)]
enum PlatformCertError {
    #[error("can't use `--platform-cert` {place}: {why}")]
    Read { place: String, why: io::Error },
    #[error("can't use `--platform-cert` {place}: {why}")]
    Invalid { place: String, why: CertificateError },
    #[error("the certificate in {place} doesn't cover {host}")]
    WrongName { place: String, host: Hostname },
}

pub struct Observer {
    pub settings: DomainSettings,
    pub store: Arc<dyn Store>,
    acme: Option<Arc<Acme>>,
    /// The built-in CA's certificate, at a stamp of its slot.
    authority: Mutex<Option<(u64, Option<Certificate>)>>,
}

impl Observer {
    pub fn new(settings: DomainSettings, store: Arc<dyn Store>) -> Self {
        let acme = settings.acme.clone().map(Acme::new).map(Arc::new);
        Self { settings, store, acme, authority: Mutex::default() }
    }

    pub fn slot(&self, domain: &Domain, kind: CertificateKind) -> StoreKey {
        match (kind, domain.strategy) {
            (CertificateKind::Identity, _) => StoreKey::Identity(domain.name.clone()),
            (CertificateKind::Certificate, Strategy::Custom) => StoreKey::Certificate(domain.name.clone()),
            (CertificateKind::Certificate, Strategy::Platform) => StoreKey::Platform,
        }
    }

    /// Gives the certificate's state and, unless issuance is blocked, the job that would replace it.
    pub fn observe(&self, domain: &Domain, kind: CertificateKind) -> (CertificateState, Option<IssueJob>) {
        let own = StoreKey::Certificate(domain.name.clone());
        if let Some(chain) =
            self.store.foreign_certificate(&own).filter(|_| kind == CertificateKind::Certificate)
        {
            return (observe_foreign(domain, &chain, self.store.place(&own)), None);
        }
        let slot = self.slot(domain, kind);
        let mut state = CertificateState { place: self.store.place(&slot), ..CertificateState::default() };
        let job = match (&slot, &self.settings.platform_cert) {
            (StoreKey::Platform, Some(path)) if self.settings.platform_domain.is_some() => {
                Err(observe_file(domain, path, &mut state))
            }
            _ => self.issuer(domain, &slot).and_then(|issuer| {
                match self.observe_store(domain, slot, issuer, &mut state) {
                    Ok(Some(job)) => Ok(job),
                    Ok(None) => {
                        Err(Blocker::External("waiting for the process that issues certificates".to_owned()))
                    }
                    Err(error @ StateError::Ca(CaError::NotYetValid { .. })) => {
                        Err(Blocker::EarlyAuthority(error.to_string()))
                    }
                    Err(error) => Err(Blocker::Broken(error.to_string())),
                }
            }),
        };
        state.blocker = job.as_ref().err().cloned();
        (state, job.ok())
    }

    fn issuer(&self, domain: &Domain, slot: &StoreKey) -> Result<Issuer, Blocker> {
        let DomainSettings { platform_domain, builtin_ca, trust_domain, .. } = &self.settings;
        let lacking = |flags: &str| {
            Err(Blocker::NoIssuer(format!("no issuer is named; start the gateway with {flags}")))
        };
        match (slot, platform_domain, &self.acme) {
            (StoreKey::Identity(_), ..) => {
                Ok(Issuer::Builtin(Subject::Identity(spiffe_id(trust_domain, &domain.name))))
            }
            (StoreKey::Platform, Some(parent), _) if *builtin_ca => {
                Ok(Issuer::Builtin(Subject::Host(format!("*.{parent}"))))
            }
            (StoreKey::Platform, Some(_), _) => lacking("`--platform-cert FILE` or `--builtin-ca`"),
            (StoreKey::Platform, None, _) => {
                lacking("`--platform-domain`, and `--platform-cert FILE` or `--builtin-ca`")
            }
            (.., Some(acme)) => Ok(Issuer::Acme(acme.clone(), domain.host.clone())),
            _ if *builtin_ca => Ok(Issuer::Builtin(Subject::Host(domain.host.to_string()))),
            _ => lacking("`--acme-directory URL` or `--builtin-ca`"),
        }
    }

    /// Fills in `state`. There is no job if another process is the store's writer.
    fn observe_store(
        &self,
        domain: &Domain,
        slot: StoreKey,
        issuer: Issuer,
        state: &mut CertificateState,
    ) -> Result<Option<IssueJob>, StateError> {
        let files = self.store.read(&slot)?;
        let stored = read_certificate(&files)
            .map_err(|damage| StateError::Damaged { place: state.place.clone(), damage })?;
        // With its key damaged the CA can't issue, but what it has issued stays good.
        let issuer_id = match &issuer {
            Issuer::Builtin(_) => {
                state.is_builtin = true;
                let authority = self.authority();
                if let Ok(Some(authority)) = &authority {
                    builtin::check_start(authority, &*self.store)?;
                }
                authority.map(|known| known.map(|authority| authority.fingerprint.as_str().to_owned()))
            }
            Issuer::Acme(acme, _) => Ok(Some(acme.directory().to_owned())),
        };
        let mut predecessors = Vec::new();
        if let Some((certificate, Some(origin))) = stored {
            predecessors = [vec![certificate.fingerprint.clone()], origin.predecessors.clone()].concat();
            let same_name = match &issuer {
                Issuer::Builtin(Subject::Identity(id)) => certificate.uris.contains(id),
                _ => certificate.covers(&domain.host),
            };
            let same_issuer = issuer_id.as_ref().map_or(true, |id| id.as_ref() == Some(&origin.issuer));
            let issued =
                Issued { certificate, issued_at: origin.issued_at, predecessors: origin.predecessors };
            state.current = (same_name && same_issuer).then_some(issued);
        }
        issuer_id?;

        let refused = |why| StateError::RequestRefused { place: state.place.clone(), why };
        let request = files.get(REQUEST).filter(|_| matches!(slot, StoreKey::Certificate(_)));
        let request =
            request.map(|pem| SigningRequest::from_pem(pem, &domain.host)).transpose().map_err(refused)?;
        state.new_key_requested = request
            .as_ref()
            .zip(state.current.as_ref())
            .is_some_and(|(request, current)| request.key_fingerprint() != current.certificate.public_key);
        if let Issuer::Acme(acme, host) = &issuer
            && let Some(note) = self.store.annotation(&slot, Annotation::Attempts)?
        {
            let unreadable = |_| StateError::DamagedAttempts { place: state.place.clone() };
            let orders: Orders = serde_json::from_slice(&note).map_err(unreadable)?;
            let last_try = self.store.annotation(&slot, Annotation::LastTry)?;
            let last_try = last_try
                .and_then(|note| serde_json::from_slice::<LastTry>(&note).ok())
                .filter(|last_try| last_try.retry_at == orders.attempts.retry_at);
            state.tried_at = last_try.as_ref().map(|last_try| last_try.at);
            let is_unchanged = orders.subject == IssueJob::order_subject(acme, host, request.as_ref())
                && last_try.is_none_or(|last_try| last_try.settings == *acme.settings_digest());
            state.attempts = is_unchanged.then_some(orders.attempts);
        }
        if !self.store.is_writer()? {
            return Ok(None);
        }
        let is_from_acme = state.current.is_some() && !state.is_builtin;
        Ok(Some(IssueJob {
            replaces: files.get(CERTIFICATE).filter(|_| is_from_acme).and_then(|chain| identifier(chain)),
            slot,
            issuer,
            request,
            predecessors,
            failures: state.attempts.as_ref().map_or(0, |attempts| attempts.failures),
        }))
    }

    fn authority(&self) -> Result<Option<Certificate>, CaError> {
        let stamp = self.store.stamp(&StoreKey::Authority);
        let mut cached = locked(&self.authority);
        if let Some((_, certificate)) = cached.as_ref().filter(|(known, _)| *known == stamp) {
            return Ok(certificate.clone());
        }
        let certificate = builtin::open(&*self.store)?.map(|authority| authority.certificate);
        Ok(cached.insert((stamp, certificate)).1.clone())
    }
}

/// A certificate without an origin isn't ours, and gets replaced.
fn read_certificate(files: &Files) -> Result<Option<(Certificate, Option<CertificateOrigin>)>, SlotDamage> {
    let Some(chain) = files.get(CERTIFICATE) else { return Ok(None) };
    let certificate = Certificate::from_pem(chain).map_err(SlotDamage::Certificate)?;
    let origin: Option<CertificateOrigin> = files
        .get(ORIGIN)
        .map(|json| serde_json::from_slice(json))
        .transpose()
        .map_err(SlotDamage::CertificateOrigin)?;
    let key_is_ours =
        !files.contains_key(REQUEST) && origin.as_ref().is_some_and(|origin| !origin.from_request);
    if key_is_ours {
        Certificate::with_key(chain, files.get(KEY).ok_or(SlotDamage::MissingKey)?)
            .map_err(SlotDamage::Key)?;
    }
    Ok(Some((certificate, origin)))
}

/// Reads a certificate that another program, such as cert-manager, keeps in the Domain's slot.
fn observe_foreign(domain: &Domain, chain: &[u8], place: String) -> CertificateState {
    let foreign = format!("in {place}, which snigate didn't make");
    let mut current = None;
    let blocker = match Certificate::from_pem(chain) {
        _ if chain.is_empty() => Blocker::External(format!("waiting for whoever made {place} to fill it")),
        Err(why) => Blocker::Broken(format!("can't use the {CERTIFICATE} {foreign}: {why}")),
        Ok(certificate) if !certificate.covers(&domain.host) => {
            Blocker::Broken(format!("the certificate {foreign}, doesn't cover {}", domain.host))
        }
        Ok(certificate) => {
            current = Some(issued_elsewhere(certificate));
            Blocker::External("whoever made it has to renew it".to_owned())
        }
    };
    CertificateState { place, current, blocker: Some(blocker), ..CertificateState::default() }
}

fn issued_elsewhere(certificate: Certificate) -> Issued {
    Issued { issued_at: certificate.not_before, certificate, predecessors: Vec::new() }
}

/// Reads `--platform-cert`. Somebody else renews that file, so issuance is always blocked.
fn observe_file(domain: &Domain, path: &Path, state: &mut CertificateState) -> Blocker {
    state.place = path.display().to_string();
    match read_platform_cert(path, &domain.host) {
        Ok(certificate) => {
            state.current = Some(issued_elsewhere(certificate));
            Blocker::External("replace that file with a renewed one".to_owned())
        }
        Err(error) => Blocker::Broken(error.to_string()),
    }
}

fn read_platform_cert(path: &Path, host: &Hostname) -> Result<Certificate, PlatformCertError> {
    let place = || path.display().to_string();
    let pem = std::fs::read(path).map_err(|why| PlatformCertError::Read { place: place(), why })?;
    let certificate =
        Certificate::from_pem(&pem).map_err(|why| PlatformCertError::Invalid { place: place(), why })?;
    if !certificate.covers(host) {
        return Err(PlatformCertError::WrongName { place: place(), host: host.clone() });
    }
    Ok(certificate)
}
