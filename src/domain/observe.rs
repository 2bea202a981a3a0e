//! Reads a Domain's pairs, and works out how each would be replaced.

use std::path::Path;
use std::sync::{Arc, Mutex};

use super::Settings;
use super::issuer::{Acme, Issuer, Job, Orders, Origin, builtin};
use super::reconcile::{Holding, Issued, Obstacle, Pair};
use super::store::{CERTIFICATE, Files, KEY, Note, ORIGIN, REQUEST, Slot, Store};
use crate::model::{Domain, Strategy};
use crate::pki::{Certificate, Fingerprint, Request, Subject, spiffe_id};
use crate::sys::task::locked;

pub struct Observer {
    pub settings: Settings,
    pub store: Arc<dyn Store>,
    acme: Option<Arc<Acme>>,
    /// The built-in CA's fingerprint, at a stamp of its slot.
    authority: Mutex<Option<(u64, Option<Fingerprint>)>>,
}

impl Observer {
    pub fn new(settings: Settings, store: Arc<dyn Store>) -> Self {
        let acme = settings.acme.clone().map(Acme::new).map(Arc::new);
        Self { settings, store, acme, authority: Mutex::default() }
    }

    pub fn slot(&self, domain: &Domain, pair: Pair) -> Slot {
        match (pair, domain.strategy) {
            (Pair::Identity, _) => Slot::Identity(domain.name.clone()),
            (Pair::Certificate, Strategy::Custom) => Slot::Certificate(domain.name.clone()),
            (Pair::Certificate, Strategy::Platform) => Slot::Platform,
        }
    }

    /// The pair, and unless something stands in the way the job that would replace it.
    pub fn look(&self, domain: &Domain, pair: Pair) -> (Holding, Option<Job>) {
        let slot = self.slot(domain, pair);
        let mut holding = Holding { place: self.store.place(&slot), ..Holding::default() };
        let job = match (&slot, &self.settings.platform_cert) {
            (Slot::Platform, Some(path)) if self.settings.platform_domain.is_some() => {
                Err(look_at_file(domain, path, &mut holding))
            }
            _ => self
                .issuer(domain, &slot)
                .and_then(|issuer| self.look_in_store(domain, slot, issuer, &mut holding)),
        };
        let job = job.map_err(|obstacle| holding.obstacle = Some(obstacle)).ok();
        (holding, job)
    }

    fn issuer(&self, domain: &Domain, slot: &Slot) -> Result<Issuer, Obstacle> {
        let Settings { platform_domain, builtin_ca, trust_domain, .. } = &self.settings;
        let lacking = |flags: &str| {
            Err(Obstacle::NoIssuer(format!("no issuer is named; start the gateway with {flags}")))
        };
        match (slot, platform_domain, &self.acme) {
            (Slot::Identity(_), ..) => {
                Ok(Issuer::Builtin(Subject::Identity(spiffe_id(trust_domain, &domain.name))))
            }
            (Slot::Platform, Some(parent), _) if *builtin_ca => {
                Ok(Issuer::Builtin(Subject::Host(format!("*.{parent}"))))
            }
            (Slot::Platform, Some(_), _) => lacking("`--platform-cert FILE` or `--builtin-ca`"),
            (Slot::Platform, None, _) => {
                lacking("`--platform-domain`, and `--platform-cert FILE` or `--builtin-ca`")
            }
            (.., Some(acme)) => Ok(Issuer::Acme(acme.clone(), domain.host.clone())),
            _ if *builtin_ca => Ok(Issuer::Builtin(Subject::Host(domain.host.to_string()))),
            _ => lacking("`--acme-directory URL` or `--builtin-ca`"),
        }
    }

    fn look_in_store(
        &self,
        domain: &Domain,
        slot: Slot,
        issuer: Issuer,
        holding: &mut Holding,
    ) -> Result<Job, Obstacle> {
        let broken = |error: std::io::Error| Obstacle::Broken(error.to_string());
        let files = self.store.read(&slot).map_err(broken)?;
        let damaged = |why| {
            Obstacle::Broken(format!(
                "the pair in {} is damaged: {why}; restore it, or remove {CERTIFICATE} to get a new one",
                holding.place
            ))
        };
        let stored = read_pair(&files).map_err(damaged)?;
        // With its key damaged the CA can't issue, but what it has issued stays good.
        let issuer_id = match &issuer {
            Issuer::Builtin(_) => {
                self.authority().map(|known| known.map(|fingerprint| fingerprint.as_str().to_owned()))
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
            holding.current = (same_name && same_issuer).then_some(issued);
        }
        issuer_id.map_err(Obstacle::Broken)?;

        let refused = |why| {
            Obstacle::Broken(format!(
                "the {REQUEST} in {} is not signed: {why}; mend or remove it",
                holding.place
            ))
        };
        let request = files.get(REQUEST).filter(|_| matches!(slot, Slot::Certificate(_)));
        let request = request.map(|pem| Request::from_pem(pem, &domain.host)).transpose().map_err(refused)?;
        holding.new_key_requested = request
            .as_ref()
            .zip(holding.current.as_ref())
            .is_some_and(|(request, current)| request.key_fingerprint() != current.certificate.public_key);
        if let Issuer::Acme(acme, host) = &issuer
            && let Some(note) = self.store.note(&slot, Note::Attempts).map_err(broken)?
        {
            let unreadable = |_| {
                Obstacle::Broken(format!(
                    "the {} of {} is damaged; remove it",
                    Note::Attempts.name(),
                    holding.place
                ))
            };
            let orders: Orders = serde_json::from_slice(&note).map_err(unreadable)?;
            holding.attempts = (orders.subject == Job::order_subject(acme, host, request.as_ref()))
                .then_some(orders.attempts);
        }
        if !self.store.is_writer().map_err(broken)? {
            return Err(Obstacle::Elsewhere("waiting for the process that issues certificates".to_owned()));
        }
        Ok(Job {
            slot,
            issuer,
            request,
            predecessors,
            failures: holding.attempts.as_ref().map_or(0, |attempts| attempts.failures),
        })
    }

    fn authority(&self) -> Result<Option<Fingerprint>, String> {
        let (stamp, mut cached) = (self.store.stamp(&Slot::Authority), locked(&self.authority));
        if let Some((_, fingerprint)) = cached.as_ref().filter(|(known, _)| *known == stamp) {
            return Ok(fingerprint.clone());
        }
        let fingerprint = builtin::open(&*self.store)?.map(|authority| authority.certificate.fingerprint);
        Ok(cached.insert((stamp, fingerprint)).1.clone())
    }
}

/// A certificate without an origin isn't ours, and gets replaced.
fn read_pair(files: &Files) -> Result<Option<(Certificate, Option<Origin>)>, String> {
    let Some(chain) = files.get(CERTIFICATE) else { return Ok(None) };
    let certificate = Certificate::from_pem(chain).map_err(|why| format!("{CERTIFICATE}: {why}"))?;
    let origin: Option<Origin> = files
        .get(ORIGIN)
        .map(|json| serde_json::from_slice(json))
        .transpose()
        .map_err(|why| format!("{ORIGIN}: {why}"))?;
    let key_is_ours =
        !files.contains_key(REQUEST) && origin.as_ref().is_some_and(|origin| !origin.from_request);
    if key_is_ours {
        Certificate::with_key(chain, files.get(KEY).ok_or(format!("{KEY} is missing"))?)?;
    }
    Ok(Some((certificate, origin)))
}

/// `--platform-cert`, which somebody else renews.
fn look_at_file(domain: &Domain, path: &Path, holding: &mut Holding) -> Obstacle {
    holding.place = path.display().to_string();
    let read =
        std::fs::read(path).map_err(|error| error.to_string()).and_then(|pem| Certificate::from_pem(&pem));
    match read {
        Err(why) => Obstacle::Broken(format!("can't use `--platform-cert` {}: {why}", holding.place)),
        Ok(certificate) if !certificate.covers(&domain.host) => {
            Obstacle::Broken(format!("the certificate in {} doesn't cover {}", holding.place, domain.host))
        }
        Ok(certificate) => {
            holding.current =
                Some(Issued { issued_at: certificate.not_before, certificate, predecessors: Vec::new() });
            Obstacle::Elsewhere("replace that file with a renewed one".to_owned())
        }
    }
}
