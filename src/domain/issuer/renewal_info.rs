//! Asks the CA when a certificate should be renewed (RFC 9773).

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use instant_acme::{CertificateIdentifier, Error};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::Mutex;
use x509_parser::extensions::ParsedExtension;

use super::acme_client::{AcmeClient, AcmeSettings};
use crate::domain::reconcile::RenewalAdvice;
use crate::model::{Shown, with_causes};
use crate::telemetry::log::throttled;

const HOUR: Duration = Duration::from_secs(3600);
const USUAL_PAUSE: Duration = Duration::from_secs(6 * 3600);
/// The bounds on `Retry-After`.
const PAUSE: std::ops::Range<Duration> = Duration::from_secs(60)..Duration::from_secs(24 * 3600);
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AcmeDirectory {
    renewal_info: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Suggestion {
    suggested_window: RenewalWindow,
}

#[derive(Deserialize)]
struct RenewalWindow {
    start: Timestamp,
    end: Timestamp,
}

/// What all Domains' questions share for an hour.
struct KnownDirectory {
    client: AcmeClient,
    directory: AcmeDirectory,
    read_at: Instant,
}

/// Asks one question at a time.
#[derive(Default)]
pub struct RenewalInfo(Mutex<Option<KnownDirectory>>);

impl RenewalInfo {
    pub async fn advice(&self, settings: &AcmeSettings, id: &CertificateIdentifier<'_>) -> RenewalAdvice {
        let mut server = self.0.lock().await;
        let asked = tokio::time::timeout(DEADLINE, ask(&mut server, settings, id)).await;
        let (renew_at, pause) =
            asked.unwrap_or(Err(Error::Str("an answer in time"))).unwrap_or_else(|error| {
                let error = with_causes(&error);
                throttled!(warn, error = %Shown(&error), "can't get the CA's renewal information");
                (None, HOUR)
            });
        RenewalAdvice { renew_at, ask_at: Timestamp::now() + pause }
    }
}

/// Gives when to renew, and how long until the next question.
async fn ask(
    known: &mut Option<KnownDirectory>,
    settings: &AcmeSettings,
    id: &CertificateIdentifier<'_>,
) -> Result<(Option<Timestamp>, Duration), Error> {
    let server = match known.take().filter(|server| server.read_at.elapsed() < HOUR) {
        Some(server) => server,
        None => {
            let client = AcmeClient::new(settings).map_err(|error| Error::Other(error.into()))?;
            let directory = client.get(&settings.directory).await?;
            KnownDirectory { client, directory, read_at: Instant::now() }
        }
    };
    let KnownDirectory { client, directory, .. } = known.insert(server);
    let Some(url) = &directory.renewal_info else { return Ok((None, USUAL_PAUSE)) };
    let suggestion: Suggestion = client.get(&format!("{}/{id}", url.trim_end_matches('/'))).await?;
    let RenewalWindow { start, end } = suggestion.suggested_window;
    if end <= start {
        return Err(Error::Str("a window that ends after it starts"));
    }
    // The certificate picks its point in the window, so that asking again doesn't move it.
    let mut hasher = DefaultHasher::new();
    id.serial.hash(&mut hasher);
    let offset = end.duration_since(start).unsigned_abs() / 1000 * (hasher.finish() % 1000) as u32;
    let pause = client.last_answer().and_then(|answer| answer.retry_after).unwrap_or(USUAL_PAUSE);
    Ok((start.checked_add(offset).ok(), pause.clamp(PAUSE.start, PAUSE.end)))
}

/// What the CA knows a chain's first certificate by: its issuer's key id, and its serial.
pub fn identifier(chain: &[u8]) -> Option<CertificateIdentifier<'static>> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(chain).ok()?;
    let certificate = pem.parse_x509().ok()?;
    let key_id = certificate.iter_extensions().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(authority) => authority.key_identifier.as_ref(),
        _ => None,
    })?;
    Some(CertificateIdentifier::new(key_id.0.into(), certificate.raw_serial().into()))
}
