//! What the gateway needs to know of a certificate, or of a request for one.

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use x509_parser::certificate::X509Certificate;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::error::X509Error;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::prelude::FromDer;
use x509_parser::public_key::PublicKey;

use super::pem::{Bundle, KeyError, PemError, PrivateKey};
use crate::model::{Hostname, Shown};

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error(transparent)]
    Pem(#[from] PemError),
    #[error("it holds no whole certificate in PEM")]
    NotPem,
    #[error("it holds a private key, and no certificate")]
    OnlyKey,
    #[error("it holds a certificate request, and no certificate")]
    OnlyRequest,
    #[error("it is not a valid certificate: {0}")]
    Malformed(x509_parser::nom::Err<X509Error>),
    #[error(
        "the chain is in the wrong order; put the server's own certificate first, and its issuers after it"
    )]
    WrongOrder,
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error("the certificate at line {0} is marked as not trusted for TLS; take it out")]
    Distrusted(usize),
    #[error(
        "it holds a revocation list, which is never checked; take the list out, and for `--client-ca` take revoked clients out of `--allow`"
    )]
    RevocationList,
    #[error("certificate {number} can't be a root: {cause}")]
    UnusableRoot { number: usize, cause: rustls::Error },
}

/// A SHA-256 digest, in hex.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self(data_encoding::HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()))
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
    /// The names and wildcards that it is for, in lower case.
    pub dns_names: Vec<String>,
    pub uris: Vec<String>,
}

impl Certificate {
    /// Reads the first certificate of a chain.
    pub fn from_pem(pem: &[u8]) -> Result<Self, CertificateError> {
        let chain = read(pem)?.certificates;
        let parsed = parse_all(&chain)?;
        let first = parsed[0].subject();
        if parsed.iter().any(|other| other.issuer() == first && other.subject() != first) {
            return Err(CertificateError::WrongOrder);
        }
        Self::from_der(&chain[0])
    }

    pub fn from_der(der: &[u8]) -> Result<Self, CertificateError> {
        let parsed = parse(der)?;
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
        let alternatives = parsed.subject_alternative_name().ok().flatten();
        for name in alternatives.iter().flat_map(|names| &names.value.general_names) {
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
        let (chain, key) = read_pair(chain_pem, key_pem)?;
        Ok(CertifiedKey::new(chain, key.signer))
    }

    pub fn roots(pem: &[u8]) -> Result<rustls::RootCertStore, CertificateError> {
        let bundle = read(pem)?;
        if let Some(line) = bundle.distrusted {
            return Err(CertificateError::Distrusted(line));
        }
        if bundle.has_revocation_list {
            return Err(CertificateError::RevocationList);
        }
        let mut roots = rustls::RootCertStore::empty();
        for (root, number) in bundle.certificates.into_iter().zip(1..) {
            roots.add(root).map_err(|cause| CertificateError::UnusableRoot { number, cause })?;
        }
        Ok(roots)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("it is not a certificate request in PEM")]
    NotPem,
    #[error(transparent)]
    Pem(#[from] PemError),
    #[error("it holds {0} requests; leave one")]
    Several(usize),
    #[error(
        "its key or its digest is not supported; use P-256, P-384, Ed25519 or RSA of 2048 to 8192 bits, with SHA-256 or SHA-384"
    )]
    Unsupported,
    #[error("it can't be read: {0}")]
    Malformed(x509_parser::nom::Err<X509Error>),
    #[error("its signature is wrong")]
    BadSignature,
    #[error("it asks to be a CA")]
    AsksForCa,
    #[error("it asks for [{}], and not for {host} alone", Shown(&names.join(", ")))]
    WrongNames { names: Vec<String>, host: Hostname },
}

/// A request for exactly one host, signed by the key in it.
#[derive(Clone, Debug, PartialEq)]
pub struct SigningRequest {
    pub der: Vec<u8>,
    /// The SubjectPublicKeyInfo, in DER.
    pub public_key: Vec<u8>,
}

impl SigningRequest {
    pub fn new(host: &Hostname, key: &rcgen::KeyPair) -> Result<Self, rcgen::Error> {
        let mut params = rcgen::CertificateParams::new([host.to_string()])?;
        params.distinguished_name = rcgen::DistinguishedName::new();
        Ok(Self {
            der: params.serialize_request(key)?.der().to_vec(),
            public_key: rcgen::PublicKeyData::subject_public_key_info(key),
        })
    }

    /// Reads what a workload has left, and refuses it unless it asks for `host` and nothing else.
    pub fn from_pem(pem: &[u8], host: &Hostname) -> Result<Self, RequestError> {
        let requests = Bundle::read(pem)?.requests;
        let der = match &requests[..] {
            [] => return Err(RequestError::NotPem),
            [der] => der,
            several => return Err(RequestError::Several(several.len())),
        };
        let (_, request) = X509CertificationRequest::from_der(der).map_err(RequestError::Malformed)?;
        let info = &request.certification_request_info;
        request.verify_signature().map_err(|error| match (error, info.subject_pki.parsed()) {
            (X509Error::SignatureUnsupportedAlgorithm, _) => RequestError::Unsupported,
            // A modulus may begin with a zero byte.
            (_, Ok(PublicKey::RSA(key))) if !(256..=1025).contains(&key.modulus.len()) => {
                RequestError::Unsupported
            }
            _ => RequestError::BadSignature,
        })?;
        let mut names: Vec<String> =
            info.subject.iter_common_name().map(|name| name.as_str().unwrap_or("?").to_owned()).collect();
        for extension in request.requested_extensions().into_iter().flatten() {
            match extension {
                ParsedExtension::SubjectAlternativeName(alternatives) => {
                    names.extend(alternatives.general_names.iter().map(|name| match name {
                        GeneralName::DNSName(name) => (*name).to_owned(),
                        other => other.to_string(),
                    }))
                }
                ParsedExtension::BasicConstraints(constraints) if constraints.ca => {
                    return Err(RequestError::AsksForCa);
                }
                _ => {}
            }
        }
        if names.is_empty() || names.iter().any(|name| !name.eq_ignore_ascii_case(host.as_str())) {
            return Err(RequestError::WrongNames { names, host: host.clone() });
        }
        Ok(Self { public_key: info.subject_pki.raw.to_vec(), der: der.to_vec() })
    }

    pub fn key_fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.public_key)
    }
}

/// A chain, and the key of its first certificate.
pub(super) fn read_pair(
    chain_pem: &[u8],
    key_pem: &[u8],
) -> Result<(Vec<CertificateDer<'static>>, PrivateKey), CertificateError> {
    let chain = read(chain_pem)?.certificates;
    let parsed = parse_all(&chain)?;
    let key_of = |certificate: &X509Certificate<'_>| PrivateKey::find(key_pem, certificate.public_key());
    let key = match key_of(&parsed[0]) {
        Err(KeyError::Mismatch) if parsed[1..].iter().any(|later| key_of(later).is_ok()) => {
            return Err(CertificateError::WrongOrder);
        }
        found => found?,
    };
    Ok((chain, key))
}

/// A file with at least one certificate.
fn read(pem: &[u8]) -> Result<Bundle, CertificateError> {
    match Bundle::read(pem)? {
        bundle if !bundle.certificates.is_empty() => Ok(bundle),
        bundle if !bundle.requests.is_empty() => Err(CertificateError::OnlyRequest),
        bundle if bundle.has_key() => Err(CertificateError::OnlyKey),
        _ => Err(CertificateError::NotPem),
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, CertificateError> {
    Ok(x509_parser::parse_x509_certificate(der).map_err(CertificateError::Malformed)?.1)
}

fn parse_all<'a>(chain: &'a [CertificateDer<'_>]) -> Result<Vec<X509Certificate<'a>>, CertificateError> {
    chain.iter().map(|der| parse(der)).collect()
}
