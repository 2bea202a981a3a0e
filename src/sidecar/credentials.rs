//! The sidecar's certificate and its clients' CA, read again as they change.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use rustls::sign::SingleCertAndKey;
use tokio::task::JoinHandle;

use super::identities::{ClientCaError, IdentityVerifier};
use crate::pki::{self, Certificate, CertificateError, IdentityPattern, tls};

const POLL: Duration = Duration::from_millis(500);

pub struct Credentials {
    pub folder: PathBuf,
    /// If set, every client needs a certificate from this CA that holds an allowed identity.
    pub client_ca: Option<PathBuf>,
    pub allowed: Vec<IdentityPattern>,
    pub alpn: Vec<String>,
}

#[derive(PartialEq)]
struct Contents {
    chain: Vec<u8>,
    key: Vec<u8>,
    client_ca: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {source}", path.display())]
struct ReadError {
    path: PathBuf,
    source: io::Error,
}

/// A failure that repeats is equal to the last, and so is logged once.
impl PartialEq for ReadError {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path && self.source.kind() == other.source.kind()
    }
}

#[derive(Debug, thiserror::Error)]
enum ConfigError {
    #[error("tls.crt: {0}")]
    Chain(CertificateError),
    #[error(transparent)]
    Key(CertificateError),
    #[error(transparent)]
    ClientCa(#[from] ClientCaError),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

impl Credentials {
    /// Loads the files now, and again whenever they change. Files that can't be used leave the last good ones in place.
    pub fn watch(self, current: Arc<ArcSwapOption<ServerConfig>>) -> JoinHandle<()> {
        let mut last = None;
        let mut reload = move || {
            let contents = self.read();
            if last.as_ref() == Some(&contents) {
                return;
            }
            match contents.as_ref().map(|contents| self.configure(contents)) {
                Ok(Ok(config)) => {
                    current.store(Some(Arc::new(config)));
                    tracing::info!(folder = ?self.folder, "certificate loaded");
                }
                Ok(Err(error)) => self.warn(&error),
                Err(error) => self.warn(error),
            }
            last = Some(contents);
        };
        reload();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(POLL).await;
                reload();
            }
        })
    }

    fn warn(&self, error: &dyn std::error::Error) {
        let error = error.to_string();
        tracing::warn!(folder = ?self.folder, error, "can't load the certificate; waiting for a good one");
    }

    fn read(&self) -> Result<Contents, ReadError> {
        let read =
            |path: &Path| std::fs::read(path).map_err(|source| ReadError { path: path.to_owned(), source });
        let chain = read(&self.folder.join("tls.crt"))?;
        let key = match read(&self.folder.join("tls.key")) {
            Err(error) if error.source.kind() == io::ErrorKind::NotFound && pki::holds_key(&chain) => {
                chain.clone()
            }
            key => key?,
        };
        Ok(Contents { chain, key, client_ca: self.client_ca.as_deref().map(read).transpose()? })
    }

    fn configure(&self, Contents { chain, key, client_ca }: &Contents) -> Result<ServerConfig, ConfigError> {
        let builder = tls::server()?;
        let builder = match client_ca {
            Some(pem) => {
                builder.with_client_cert_verifier(Arc::new(IdentityVerifier::new(pem, self.allowed.clone())?))
            }
            None => builder.with_no_client_auth(),
        };
        let pair = Certificate::with_key(chain, key).map_err(|error| match error {
            CertificateError::Key(_) => ConfigError::Key(error),
            _ => ConfigError::Chain(error),
        })?;
        let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        config.alpn_protocols = self.alpn.iter().map(|id| id.clone().into()).collect();
        if client_ca.is_some() {
            // A resumed session shows no certificate, and would outlive that certificate's expiry.
            config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        }
        Ok(config)
    }
}
