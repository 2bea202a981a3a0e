//! Admits clients by the SPIFFE id in their certificate, during the handshake.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::model::text::Shown;
use crate::pki::{self, Certificate, IdentityPattern, tls};
use crate::telemetry::log::throttled;

#[derive(Debug, thiserror::Error)]
pub enum ClientCaError {
    #[error("the client CA: {0}")]
    Certificate(#[from] pki::CertificateError),
    #[error(transparent)]
    Verifier(#[from] VerifierBuilderError),
}

#[derive(Debug)]
pub struct IdentityVerifier {
    chains: Arc<dyn ClientCertVerifier>,
    allowed: Vec<IdentityPattern>,
}

impl IdentityVerifier {
    pub fn new(ca_pem: &[u8], allowed: Vec<IdentityPattern>) -> Result<Self, ClientCaError> {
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
