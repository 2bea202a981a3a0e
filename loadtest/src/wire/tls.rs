//! Real TLS: a full handshake, one message each way, and `close_notify` from both ends.

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, ServerConfig, ServerConnection,
    SignatureScheme,
};

use super::link::{Link, unless_blocked};
use super::pattern::{Cursor, Direction};
use super::{MESSAGE, Step};

pub fn client_config() -> Result<Arc<ClientConfig>> {
    let verifier = AnyCertificate(provider().signature_verification_algorithms);
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

pub fn server_config() -> Result<Arc<ServerConfig>> {
    // rcgen would choose P-384, which makes a handshake much dearer.
    let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["load.test".to_owned()])?.self_signed(&pair)?;
    let key = PrivatePkcs8KeyDer::from(pair.serialize_der());
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// Either end of one TLS connection.
pub struct Session {
    tls: Connection,
    inbound: Cursor,
    peer_closed: bool,
}

impl Session {
    pub fn client(config: Arc<ClientConfig>, name: &str) -> Result<Box<Self>> {
        let mut tls = ClientConnection::new(config, ServerName::try_from(name.to_owned())?)?;
        tls.writer().write_all(message(Direction::ToBackend))?;
        Ok(Self::new(tls.into(), Direction::ToClient))
    }

    /// `opening` is what was already read from the socket.
    pub fn server(config: Arc<ServerConfig>, mut opening: &[u8]) -> Result<Box<Self>> {
        let mut tls = ServerConnection::new(config)?;
        while !opening.is_empty() && tls.read_tls(&mut opening)? > 0 {
            tls.process_new_packets()?;
        }
        Ok(Self::new(tls.into(), Direction::ToBackend))
    }

    pub fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) -> Result<Step> {
        while !self.peer_closed {
            self.flush(link)?;
            let Some(count) = unless_blocked(self.tls.read_tls(link))? else {
                return Ok(Step::Waiting);
            };
            ensure!(count > 0, "the connection ended without close_notify");
            self.tls.process_new_packets()?;
            self.take_plaintext(buffer)?;
        }
        let received = self.inbound.passed();
        ensure!(received == MESSAGE, "got {received} bytes over TLS, expected {MESSAGE}");
        self.flush(link)?;
        Ok(if self.tls.wants_write() { Step::Waiting } else { Step::Closed })
    }

    fn new(tls: Connection, inbound: Direction) -> Box<Self> {
        Box::new(Self { tls, inbound: Cursor::new(0, inbound), peer_closed: false })
    }

    fn take_plaintext(&mut self, buffer: &mut [u8]) -> Result<()> {
        while let Some(count) = unless_blocked(self.tls.reader().read(buffer))? {
            if count == 0 {
                self.peer_closed = true;
                self.tls.send_close_notify();
                break;
            }
            self.inbound.check(&buffer[..count])?;
            if self.inbound.passed() == MESSAGE {
                match &mut self.tls {
                    Connection::Client(tls) => tls.send_close_notify(),
                    Connection::Server(tls) => tls.writer().write_all(message(Direction::ToClient))?,
                }
            }
        }
        Ok(())
    }

    fn flush(&mut self, link: &mut Link) -> Result<()> {
        while self.tls.wants_write() && unless_blocked(self.tls.write_tls(link))?.is_some() {}
        Ok(())
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, and nothing secret is sent")]
pub fn provider() -> Arc<CryptoProvider> {
    // The default is P-384, with which the generator would spend its time on arithmetic.
    let kx_groups = vec![ring::kx_group::X25519];
    Arc::new(CryptoProvider { kx_groups, ..ring::default_provider() })
}

fn message(direction: Direction) -> &'static [u8] {
    Cursor::new(0, direction).peek(MESSAGE)
}

/// The backend makes up its certificate, perhaps on another machine, and nothing secret is sent.
/// The handshake's signature is still verified.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
