//! The sidecar's certificate, and the clients whom it admits. The files are read again as they change.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};

use crate::model::Shown;
use crate::pki::{self, Certificate, IdentityPattern, tls};
use crate::telemetry::log::throttled;

const POLL: Duration = Duration::from_millis(500);

#[derive(Default, clap::Args)]
pub struct Credentials {
    /// The folder with tls.crt and tls.key, which may come and change later
    #[arg(long, env = "SNIGATE_CERT_DIR", value_name = "DIR")]
    pub cert_dir: PathBuf,

    /// Demand a client certificate from this CA
    #[arg(long, env = "SNIGATE_CLIENT_CA", value_name = "FILE", requires = "allow")]
    pub client_ca: Option<PathBuf>,

    /// A SPIFFE id to admit; a trailing `*` covers many (repeatable)
    #[arg(long, env = "SNIGATE_ALLOW", value_name = "ID", value_delimiter = ',', requires = "client_ca")]
    pub allow: Vec<IdentityPattern>,

    /// The protocols that the workload speaks, such as h2, to agree on by ALPN
    #[arg(long, env = "SNIGATE_ALPN", value_name = "ID,ID", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub alpn: Vec<String>,

    #[arg(skip)]
    pub loaded: ArcSwapOption<ServerConfig>,
}

#[derive(PartialEq)]
struct Contents {
    chain: Vec<u8>,
    key: Vec<u8>,
    client_ca: Option<Vec<u8>>,
}

impl Credentials {
    /// Loads the files now, and again whenever they change. Files that can't be used leave the last good ones in place.
    pub async fn watch(&self) -> Infallible {
        let folder = &self.cert_dir;
        let mut last = None;
        loop {
            // A failure that repeats is equal to the last, and so is logged once.
            let contents = self.read();
            if last.as_ref() != Some(&contents) {
                let load = |contents| self.load(contents).map_err(|error| error.to_string());
                match last.insert(contents).as_ref().map_err(String::clone).and_then(load) {
                    Ok(()) => tracing::info!(?folder, "certificate loaded"),
                    Err(error) => {
                        tracing::warn!(?folder, error, "can't load the certificate; waiting for a good one")
                    }
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn read(&self) -> Result<Contents, String> {
        let failed = |path: &Path, error| format!("{}: {error}", path.display());
        let read = |path: &Path| std::fs::read(path).map_err(|error| failed(path, error));
        let chain = read(&self.cert_dir.join("tls.crt"))?;
        let key_path = self.cert_dir.join("tls.key");
        let key = match std::fs::read(&key_path) {
            Err(error) if error.kind() == ErrorKind::NotFound && pki::holds_key(&chain) => chain.clone(),
            key => key.map_err(|error| failed(&key_path, error))?,
        };
        Ok(Contents { chain, key, client_ca: self.client_ca.as_deref().map(read).transpose()? })
    }

    fn load(&self, contents: &Contents) -> Result<(), Box<dyn std::error::Error>> {
        let verifier: Arc<dyn ClientCertVerifier> = match &contents.client_ca {
            Some(pem) => {
                let roots = Certificate::roots(pem).map_err(|error| format!("the client CA: {error}"))?;
                let chains = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider());
                Arc::new(IdentityVerifier { chains: chains.build()?, allowed: self.allow.clone() })
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let pair = Certificate::with_key(&contents.chain, &contents.key).map_err(|error| match error {
            pki::CertificateError::Key(_) => error.to_string(),
            _ => format!("tls.crt: {error}"),
        })?;
        let builder = tls::server()?.with_client_cert_verifier(verifier);
        let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        config.alpn_protocols = self.alpn.iter().map(|id| id.clone().into()).collect();
        if contents.client_ca.is_some() {
            // A resumed session shows no certificate, and would outlive that certificate's expiry.
            config.session_storage = Arc::new(NoServerSessionStorage {});
        }
        self.loaded.store(Some(config.into()));
        Ok(())
    }
}

/// Admits clients by the SPIFFE id in their certificate, during the handshake.
#[derive(Debug)]
struct IdentityVerifier {
    chains: Arc<dyn ClientCertVerifier>,
    allowed: Vec<IdentityPattern>,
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
