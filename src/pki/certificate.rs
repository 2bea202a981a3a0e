//! What the gateway needs to know of a certificate.

use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

use crate::model::hostname::Hostname;
use crate::pki::tls;

/// A SHA-256 digest, in hex.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self(
            ring::digest::digest(&ring::digest::SHA256, bytes)
                .as_ref()
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
        )
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    pub fingerprint: Fingerprint,
    pub public_key: Fingerprint,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// In lower case; wildcards too.
    pub dns_names: Vec<String>,
    pub uris: Vec<String>,
}

impl Certificate {
    /// The first of a chain.
    pub fn from_pem(pem: &[u8]) -> Result<Self, String> {
        Self::from_der(&chain(pem)?[0])
    }

    pub fn from_der(der: &[u8]) -> Result<Self, String> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der)
            .map_err(|error| format!("it is not a valid certificate: {error}"))?;
        let time = |time: x509_parser::time::ASN1Time| {
            Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
        };
        let mut certificate = Self {
            fingerprint: Fingerprint::of(der),
            public_key: Fingerprint::of(parsed.public_key().raw),
            not_before: time(parsed.validity().not_before),
            not_after: time(parsed.validity().not_after),
            dns_names: Vec::new(),
            uris: Vec::new(),
        };
        for name in parsed
            .subject_alternative_name()
            .ok()
            .flatten()
            .iter()
            .flat_map(|names| &names.value.general_names)
        {
            match name {
                GeneralName::DNSName(name) => certificate.dns_names.push(name.to_ascii_lowercase()),
                GeneralName::URI(uri) => certificate.uris.push((*uri).to_owned()),
                _ => {}
            }
        }
        Ok(certificate)
    }

    /// A certificate's wildcard, unlike a route's, covers one label only.
    pub fn covers(&self, host: &Hostname) -> bool {
        let parent = host.parents().next();
        self.dns_names
            .iter()
            .any(|name| name == host.as_str() || (parent.is_some() && name.strip_prefix("*.") == parent))
    }

    /// Checks that the key belongs to the chain's first certificate.
    pub fn with_key(chain_pem: &[u8], key_pem: &[u8]) -> Result<CertifiedKey, String> {
        let key =
            PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| "the key is not a private key in PEM")?;
        CertifiedKey::from_der(chain(chain_pem)?, key, &tls::provider())
            .map_err(|error| format!("the key doesn't go with the certificate ({error})"))
    }

    pub fn roots(pem: &[u8]) -> Result<rustls::RootCertStore, String> {
        let mut roots = rustls::RootCertStore::empty();
        chain(pem)?.into_iter().try_for_each(|root| roots.add(root)).map_err(|error| error.to_string())?;
        Ok(roots)
    }
}

/// Never empty.
fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    chain
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| "it holds no whole certificate in PEM".to_owned())
}
