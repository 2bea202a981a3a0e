//! Reads a Domain's stored certificates, and works out how each would be replaced.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::issuer::builtin::{self, CaError};
use super::issuer::{Acme, AcmeSettings, CertificateOrigin, IssueJob, Issuer, LastTry, Orders, identifier};
use super::reconcile::{Blocker, CertificateKind, CertificateState, Issued};
use super::store::{Annotation, CERTIFICATE, Files, KEY, ORIGIN, REQUEST, Slot, Store, StoreKey};
use crate::model::{Domain, Hostname, Strategy};
use crate::pki::{Certificate, SigningRequest, Subject, spiffe_id};
use crate::sys::task::locked;

/// What the command line says about Domains.
#[derive(Clone, Default)]
pub struct DomainSettings {
    /// What `platform` hosts are one label under.
    pub platform_domain: Option<Hostname>,
    pub platform_cert: Option<PathBuf>,
    pub builtin_ca: bool,
    pub acme: Option<AcmeSettings>,
    pub trust_domain: String,
    pub on_certificate: Option<PathBuf>,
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

    pub fn slot(&self, domain: &Domain, kind: CertificateKind) -> Slot {
        let key = match (kind, domain.strategy) {
            (CertificateKind::Identity, _) => StoreKey::Identity(domain.name.clone()),
            (CertificateKind::Certificate, Strategy::Custom) => StoreKey::Certificate(domain.name.clone()),
            (CertificateKind::Certificate, Strategy::Platform) => StoreKey::Platform,
        };
        Slot { store: self.store.clone(), key }
    }

    /// Gives the certificate's state and, unless issuance is blocked, the job that would replace it.
    pub fn observe(&self, domain: &Domain, kind: CertificateKind) -> (CertificateState, Option<IssueJob>) {
        let own = StoreKey::Certificate(domain.name.clone());
        let foreign = self.store.foreign_certificate(&own).filter(|_| kind == CertificateKind::Certificate);
        let slot = self.slot(domain, kind);
        let mut state = CertificateState { place: slot.place(), ..CertificateState::default() };
        let job = match (foreign, &slot.key, &self.settings.platform_cert) {
            (Some(chain), ..) => {
                state.place = self.store.place(&own);
                Err(observe_foreign(&domain.host, &chain, &mut state))
            }
            (_, StoreKey::Platform, Some(path)) if self.settings.platform_domain.is_some() => {
                state.place = path.display().to_string();
                Err(observe_file(&domain.host, path, &mut state))
            }
            _ => self.observe_store(domain, slot, &mut state),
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

    /// Fills in `state`, as far as the store can be read.
    fn observe_store(
        &self,
        domain: &Domain,
        slot: Slot,
        state: &mut CertificateState,
    ) -> Result<IssueJob, Blocker> {
        let issuer = self.issuer(domain, &slot.key)?;
        let place = &state.place;
        let files = self.store.read(&slot.key)?;
        let stored = read_certificate(&files).map_err(|damage| {
            let advice = format!("restore it, or remove {CERTIFICATE} to get a new one");
            Blocker::Broken(format!("the certificate or key in {place} is damaged: {damage}; {advice}"))
        })?;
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
            Issuer::Acme(acme, _) => Ok(Some(acme.settings.directory.clone())),
        };
        let mut predecessors = Vec::new();
        if let Some((certificate, origin)) = stored {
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

        let refused =
            |why| Blocker::Broken(format!("the {REQUEST} in {place} is not signed: {why}; fix or remove it"));
        let request = files.get(REQUEST).filter(|_| matches!(slot.key, StoreKey::Certificate(_)));
        let request =
            request.map(|pem| SigningRequest::from_pem(pem, &domain.host)).transpose().map_err(refused)?;
        if let (Some(request), Some(current)) = (&request, &state.current) {
            state.new_key_requested = request.key_fingerprint() != current.certificate.public_key;
        }
        if let Issuer::Acme(acme, host) = &issuer
            && let Some(note) = slot.note(Annotation::Attempts)?
        {
            let name = Annotation::Attempts.name();
            let unreadable = |_| Blocker::Broken(format!("the {name} of {place} is damaged; remove it"));
            let orders: Orders = serde_json::from_slice(&note).map_err(unreadable)?;
            let last_try = slot.note(Annotation::LastTry)?;
            let last_try = last_try
                .and_then(|note| serde_json::from_slice::<LastTry>(&note).ok())
                .filter(|last_try| last_try.retry_at == orders.attempts.retry_at);
            state.tried_at = last_try.as_ref().map(|last_try| last_try.at);
            let is_unchanged = orders.subject == IssueJob::order_subject(acme, host, request.as_ref())
                && last_try.is_none_or(|last_try| last_try.settings == acme.settings_digest);
            state.attempts = is_unchanged.then_some(orders.attempts);
        }
        if !self.store.is_writer()? {
            return Err(Blocker::External("waiting for the process that issues certificates".to_owned()));
        }
        let is_from_acme = state.current.is_some() && !state.is_builtin;
        Ok(IssueJob {
            replaces: files.get(CERTIFICATE).filter(|_| is_from_acme).and_then(|chain| identifier(chain)),
            slot,
            issuer,
            request,
            predecessors,
            failures: state.attempts.as_ref().map_or(0, |attempts| attempts.failures),
        })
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

impl From<io::Error> for Blocker {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<CaError> for Blocker {
    fn from(error: CaError) -> Self {
        match error {
            CaError::NotYetValid { .. } => Self::EarlyAuthority(error.to_string()),
            _ => Self::Broken(error.to_string()),
        }
    }
}

/// A certificate without an origin isn't ours, and gets replaced. The error says what is damaged.
fn read_certificate(files: &Files) -> Result<Option<(Certificate, CertificateOrigin)>, String> {
    let Some(chain) = files.get(CERTIFICATE) else { return Ok(None) };
    let certificate = Certificate::from_pem(chain).map_err(|why| format!("{CERTIFICATE}: {why}"))?;
    let Some(json) = files.get(ORIGIN) else { return Ok(None) };
    let origin: CertificateOrigin = serde_json::from_slice(json).map_err(|why| format!("{ORIGIN}: {why}"))?;
    if !files.contains_key(REQUEST) && !origin.from_request {
        let key = files.get(KEY).ok_or_else(|| format!("{KEY} is missing"))?;
        Certificate::with_key(chain, key).map_err(|why| why.to_string())?;
    }
    Ok(Some((certificate, origin)))
}

/// Reads a certificate that another program, such as cert-manager, keeps in the Domain's slot.
fn observe_foreign(host: &Hostname, chain: &[u8], state: &mut CertificateState) -> Blocker {
    let place = &state.place;
    let foreign = format!("in {place}, which snigate didn't make");
    match Certificate::from_pem(chain) {
        _ if chain.is_empty() => Blocker::External(format!("waiting for whoever made {place} to fill it")),
        Err(why) => Blocker::Broken(format!("can't use the {CERTIFICATE} {foreign}: {why}")),
        Ok(certificate) if certificate.covers(host) => {
            adopt(certificate, "whoever made it has to renew it", state)
        }
        Ok(_) => Blocker::Broken(format!("the certificate {foreign}, doesn't cover {host}")),
    }
}

/// Reads `--platform-cert`.
fn observe_file(host: &Hostname, path: &Path, state: &mut CertificateState) -> Blocker {
    let place = &state.place;
    match std::fs::read(path).and_then(|pem| Certificate::from_pem(&pem).map_err(io::Error::other)) {
        Err(why) => Blocker::Broken(format!("can't use `--platform-cert` {place}: {why}")),
        Ok(certificate) if certificate.covers(host) => {
            adopt(certificate, "replace that file with a renewed one", state)
        }
        Ok(_) => Blocker::Broken(format!("the certificate in {place} doesn't cover {host}")),
    }
}

/// Takes a certificate that somebody else renews as the current one. Our own issuance is then blocked.
fn adopt(certificate: Certificate, advice: &str, state: &mut CertificateState) -> Blocker {
    state.current = Some(Issued { issued_at: certificate.not_before, certificate, predecessors: Vec::new() });
    Blocker::External(advice.to_owned())
}
