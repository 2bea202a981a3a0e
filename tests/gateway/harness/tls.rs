//! Real TLS: a certificate authority, and rustls at both ends.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ClientConnection, ConfigBuilder, DEFAULT_VERSIONS, DigitallySignedStruct, RootCertStore,
    ServerConfig, ServerConnection, SignatureScheme, StreamOwned, SupportedProtocolVersion, WantsVerifier,
};

use super::{Backend, Peer};

pub type Client = StreamOwned<ClientConnection, TcpStream>;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let subject = &mut params.distinguished_name;
        subject.push(DnType::CommonName, "snigate test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        Arc::new(roots)
    }

    pub fn issue(&self, host: &str) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let key = new_key();
        let params = CertificateParams::new([host.to_owned()]).unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        (vec![certificate.der().clone()], key)
    }

    /// A certificate and its key, in PEM.
    pub fn issue_pem(&self, host: &str) -> (String, String) {
        let key = new_key();
        let certificate = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &self.0);
        (certificate.unwrap().pem(), key.serialize_pem())
    }

    /// A client's certificate for a SPIFFE id, and its key, in PEM.
    pub fn issue_identity_pem(&self, id: &str) -> (String, String) {
        let mut params = CertificateParams::default();
        let key = new_key();
        params.subject_alt_names.push(rcgen::SanType::URI(id.try_into().unwrap()));
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    pub fn key_pem(&self) -> String {
        self.0.key().serialize_pem()
    }

    pub fn server(&self, host: &str) -> ServerConfig {
        let (chain, key) = self.issue(host);
        let builder = server_builder(provider()).with_no_client_auth();
        builder.with_single_cert(chain, key).unwrap()
    }

    pub fn client(&self) -> ClientConfig {
        let builder = client_builder(DEFAULT_VERSIONS).with_root_certificates(self.roots());
        builder.with_no_client_auth()
    }
}

pub fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

/// A certificate signing request for `hosts`, in PEM.
pub fn request(hosts: &[&str], key: &KeyPair) -> String {
    let mut params =
        CertificateParams::new(Vec::from_iter(hosts.iter().map(|&host| host.to_owned()))).unwrap();
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.serialize_request(key).unwrap().pem().unwrap()
}

/// `tls.crt` and `tls.key` of a folder.
#[track_caller]
pub fn pair_in(folder: &Path) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
    let chain = CertificateDer::pem_file_iter(folder.join("tls.crt")).unwrap().map(Result::unwrap);
    (chain.collect(), PrivateKeyDer::from_pem_file(folder.join("tls.key")).unwrap())
}

/// A client that trusts the CA in `root`, and shows the pair in the folder `identity`.
#[track_caller]
pub fn verifying_client(root: &Path, identity: Option<&Path>) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(root).unwrap()).unwrap();
    let builder = client_builder(DEFAULT_VERSIONS).with_root_certificates(roots);
    let mut config = match identity.map(pair_in) {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
        None => builder.with_no_client_auth(),
    };
    // Each connection is to see, and judge, the certificate that is served then.
    config.resumption = rustls::client::Resumption::disabled();
    config
}

/// The body of the answer to a GET, or the error.
pub fn fetch(address: SocketAddr, host: &str, config: ClientConfig) -> Result<String, String> {
    let body = connect(address, host, &[], config).and_then(|mut client| get(&mut client));
    body.map(|body| String::from_utf8(body).unwrap()).map_err(|error| error.to_string())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, and no test needs one")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

pub fn server_builder(provider: CryptoProvider) -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let builder = ServerConfig::builder_with_provider(provider.into());
    builder.with_safe_default_protocol_versions().unwrap()
}

pub fn client_builder(
    versions: &[&'static SupportedProtocolVersion],
) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider().into());
    builder.with_protocol_versions(versions).unwrap()
}

/// A client for servers whose authority the test doesn't know.
pub fn trusting_client() -> ClientConfig {
    client_builder(DEFAULT_VERSIONS)
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(TrustAnyone))
        .with_no_client_auth()
}

/// An HTTPS server that answers one request with `body`.
pub fn backend(config: ServerConfig, body: impl Into<Vec<u8>>) -> Backend {
    backend_with_head(config, "200 OK", body)
}

/// `head` is the status, and any headers after it.
pub fn backend_with_head(config: ServerConfig, head: &'static str, body: impl Into<Vec<u8>>) -> Backend {
    backend_at(([127, 0, 0, 1], 0).into(), config, head, body)
}

pub fn backend_at(
    address: SocketAddr,
    config: ServerConfig,
    head: &'static str,
    body: impl Into<Vec<u8>>,
) -> Backend {
    let config = Arc::new(config);
    let body = body.into();
    Backend::scripted_at(address, move |peer| {
        // Some clients are meant to fail, and the test judges from the client's side.
        let _ = serve(Arc::clone(&config), peer, head, &body);
    })
}

fn serve(config: Arc<ServerConfig>, peer: Peer, head: &str, body: &[u8]) -> io::Result<()> {
    let mut stream = StreamOwned::new(ServerConnection::new(config).unwrap(), peer.stream);
    for line in BufReader::new(&mut stream).lines() {
        if line?.is_empty() {
            break;
        }
    }
    // Without `Connection: close`, a client's next request would race the end of this connection.
    let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat())?;
    stream.conn.send_close_notify();
    stream.flush()
}

/// Connects and completes the handshake.
pub fn connect(address: SocketAddr, host: &str, alpn: &[&str], config: ClientConfig) -> io::Result<Client> {
    handshake(Peer::connect(address), host, alpn, config)
}

pub fn handshake(peer: Peer, host: &str, alpn: &[&str], mut config: ClientConfig) -> io::Result<Client> {
    config.alpn_protocols = alpn.iter().map(|id| id.as_bytes().to_vec()).collect();
    let name = ServerName::try_from(host.to_owned()).unwrap();
    let mut connection = ClientConnection::new(Arc::new(config), name).unwrap();
    let mut stream = peer.stream;
    while connection.is_handshaking() {
        connection.complete_io(&mut stream)?;
    }
    Ok(StreamOwned::new(connection, stream))
}

/// Sends a GET, and returns the body of the response.
pub fn get(client: &mut Client) -> io::Result<Vec<u8>> {
    get_path(client, "/")
}

pub fn get_path(client: &mut Client, path: &str) -> io::Result<Vec<u8>> {
    client.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").as_bytes())?;
    let mut response = Vec::new();
    client.read_to_end(&mut response)?;
    let blank_line = response.windows(4).position(|bytes| bytes == b"\r\n\r\n");
    let head = blank_line.ok_or_else(|| io::Error::other("not an HTTP response"))?;
    Ok(response.split_off(head + 4))
}

#[derive(Debug)]
struct TrustAnyone;

impl ServerCertVerifier for TrustAnyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let algorithms = provider().signature_verification_algorithms;
        algorithms.supported_schemes()
    }
}
