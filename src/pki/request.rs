//! Certificate signing requests.

use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::error::X509Error;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::prelude::FromDer;
use x509_parser::public_key::PublicKey;

use super::certificate::Fingerprint;
use super::pem::{Bundle, PemError};
use crate::model::hostname::Hostname;
use crate::model::text::Shown;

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
