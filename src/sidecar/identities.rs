//! Admits clients by the SPIFFE id in their certificate, during the handshake.

use std::str::FromStr;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::model::text::Shown;
use crate::pki::{self, Certificate, tls};
use crate::telemetry::log::throttled;

#[derive(Debug, thiserror::Error)]
#[error("write an id such as spiffe://cluster.local/ns/dev/sa/billing, which may end in `*`")]
pub struct InvalidIdentity;

#[derive(Debug, thiserror::Error)]
pub enum ClientCaError {
    #[error("the client CA: {0}")]
    Certificate(#[from] pki::CertificateError),
    #[error(transparent)]
    Verifier(#[from] VerifierBuilderError),
}

/// A SPIFFE id to admit. With a trailing `*` it is a prefix.
#[derive(Clone, Debug)]
pub struct Allowed(String);

impl Allowed {
    fn covers(&self, id: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == id, |start| id.starts_with(start))
    }
}

impl FromStr for Allowed {
    type Err = InvalidIdentity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = text.strip_suffix('*').unwrap_or(text);
        let valid = text == "*" || (start.starts_with("spiffe://") && !start.contains('*'));
        valid.then(|| Self(text.to_owned())).ok_or(InvalidIdentity)
    }
}

#[derive(Debug)]
pub struct IdentityVerifier {
    chains: Arc<dyn ClientCertVerifier>,
    allowed: Vec<Allowed>,
}

impl IdentityVerifier {
    pub fn new(ca_pem: &[u8], allowed: Vec<Allowed>) -> Result<Self, ClientCaError> {
        let roots = Certificate::roots(ca_pem)?;
        let chains = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).build()?;
        Ok(Self { chains, allowed })
    }
}

impl ClientCertVerifier for IdentityVerifier {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.chains.verify_client_cert(leaf, rest, now)?;
        let ids = Certificate::from_der(leaf).map_err(|_| CertificateError::BadEncoding)?.uris;
        match &ids[..] {
            [id] if id.starts_with("spiffe://") && self.allowed.iter().any(|allowed| allowed.covers(id)) => {
                Ok(verified)
            }
            _ => {
                throttled!(info, identity = %Shown(&ids.join(" ")), "this identity is not in `--allow`");
                Err(CertificateError::ApplicationVerificationFailure.into())
            }
        }
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
