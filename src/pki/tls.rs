//! The one choice of cryptography, for the few places that speak TLS themselves. The relay never does.

use std::sync::{Arc, OnceLock};

use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::kx_group;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, ServerConfig, SignatureScheme, WantsVerifier,
};

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
pub fn provider() -> Arc<CryptoProvider> {
    // By default P-384 comes first, which costs a probe more than all the rest of its handshake.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..crypto::ring::default_provider() })
}

pub fn client() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()
}

pub fn server() -> Result<ConfigBuilder<ServerConfig, WantsVerifier>, rustls::Error> {
    ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()
}

/// P-256: every client accepts it, and it is many times faster than the larger curves.
pub fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// What TLS itself said, if that is why a connection failed.
pub fn cause(error: &std::io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

/// A client for probes, which carry no secret and judge the certificate themselves, if at all.
/// `shown` gets the server's certificate, once the server has proven that it holds the key.
pub fn unverifying_client(
    shown: Arc<OnceLock<CertificateDer<'static>>>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    let verifier = AnyCertificate { algorithms: provider().signature_verification_algorithms, shown };
    Ok(client()?.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

/// A client for health checks, which ask only whether a server answers. It reads neither the certificate nor the
/// signature, so it takes certificates and keys that ring can't verify.
pub fn checking_client() -> Result<ClientConfig, Error> {
    Ok(client()?.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer)).with_no_client_auth())
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        use SignatureScheme::{ECDSA_NISTP521_SHA512, ECDSA_SHA1_Legacy, ED448, RSA_PKCS1_SHA1};
        // RFC 8446's rsa_pss_pss schemes, for which rustls has no names.
        let for_pss_keys = [0x0809, 0x080a, 0x080b].map(SignatureScheme::from);
        let mut schemes = provider().signature_verification_algorithms.supported_schemes();
        schemes.extend([ECDSA_NISTP521_SHA512, ED448]);
        schemes.extend(for_pss_keys);
        schemes.extend([RSA_PKCS1_SHA1, ECDSA_SHA1_Legacy]);
        schemes
    }
}

/// Accepts any certificate whose key the server shows that it holds.
#[derive(Debug)]
struct AnyCertificate {
    algorithms: WebPkiSupportedAlgorithms,
    shown: Arc<OnceLock<CertificateDer<'static>>>,
}

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
            .inspect(|_| _ = self.shown.set(certificate.clone().into_owned()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
            .inspect(|_| _ = self.shown.set(certificate.clone().into_owned()))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_makes_one_cheap_key_share() {
        let config = unverifying_client(Arc::default()).unwrap().with_no_client_auth();
        let mut client = rustls::ClientConnection::new(config.into(), "a.test".try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        let only_x25519 = [0, 51, 0, 38, 0, 36, 0, 29, 0, 32];
        assert!(hello.windows(only_x25519.len()).any(|bytes| bytes == only_x25519));
    }
}
