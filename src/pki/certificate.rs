//! What the gateway needs to know of a certificate.

use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::error::X509Error;
use x509_parser::extensions::GeneralName;

use super::tls;
use crate::model::hostname::Hostname;

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("it holds no whole certificate in PEM")]
    NotPem,
    #[error("it is not a valid certificate: {0}")]
    Malformed(x509_parser::nom::Err<X509Error>),
    #[error("the key is not a private key in PEM")]
    KeyNotPem,
    #[error("the key doesn't go with the certificate ({0})")]
    KeyMismatch(rustls::Error),
    #[error(transparent)]
    UnusableRoot(rustls::Error),
}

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
    /// Reads the first certificate of a chain.
    pub fn from_pem(pem: &[u8]) -> Result<Self, CertificateError> {
        Self::from_der(&chain(pem)?[0])
    }

    pub fn from_der(der: &[u8]) -> Result<Self, CertificateError> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).map_err(CertificateError::Malformed)?;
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
    pub fn with_key(chain_pem: &[u8], key_pem: &[u8]) -> Result<CertifiedKey, CertificateError> {
        let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| CertificateError::KeyNotPem)?;
        CertifiedKey::from_der(chain(chain_pem)?, key, &tls::provider())
            .map_err(CertificateError::KeyMismatch)
    }

    pub fn roots(pem: &[u8]) -> Result<rustls::RootCertStore, CertificateError> {
        let mut roots = rustls::RootCertStore::empty();
        for root in chain(pem)? {
            roots.add(root).map_err(CertificateError::UnusableRoot)?;
        }
        Ok(roots)
    }
}

/// The certificates in the PEM, of which there is at least one.
fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, CertificateError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or(CertificateError::NotPem)
}
