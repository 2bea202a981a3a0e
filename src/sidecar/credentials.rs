//! The sidecar's certificate and its clients' CA, read again as they change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use rustls::sign::SingleCertAndKey;
use tokio::task::JoinHandle;

use super::identities::{Allowed, IdentityVerifier};
use crate::pki::Certificate;
use crate::pki::tls;

const POLL: Duration = Duration::from_millis(500);

pub struct Credentials {
    pub folder: PathBuf,
    /// With it, every client needs a certificate from there that holds an allowed identity.
    pub client_ca: Option<PathBuf>,
    pub allowed: Vec<Allowed>,
    pub alpn: Vec<String>,
}

/// The certificate, the key and the CA.
type Contents = (Vec<u8>, Vec<u8>, Option<Vec<u8>>);

impl Credentials {
    /// Loads them now if it can, and from then on. What can't be used leaves the last good ones in place.
    pub fn follow(self, current: Arc<ArcSwapOption<ServerConfig>>) -> JoinHandle<()> {
        let mut last = None;
        let mut look = move || {
            let contents = self.read();
            if last.as_ref() == Some(&contents) {
                return;
            }
            match last
                .insert(contents)
                .as_ref()
                .map_err(String::clone)
                .and_then(|contents| self.configure(contents))
            {
                Ok(config) => {
                    current.store(Some(Arc::new(config)));
                    tracing::info!(folder = ?self.folder, "certificate loaded");
                }
                Err(error) => {
                    tracing::warn!(folder = ?self.folder, error, "can't load the certificate; waiting for a good one")
                }
            }
        };
        look();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(POLL).await;
                look();
            }
        })
    }

    fn read(&self) -> Result<Contents, String> {
        let read = |path: &Path| std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()));
        Ok((
            read(&self.folder.join("tls.crt"))?,
            read(&self.folder.join("tls.key"))?,
            self.client_ca.as_deref().map(read).transpose()?,
        ))
    }

    fn configure(&self, (chain, key, client_ca): &Contents) -> Result<ServerConfig, String> {
        let builder = tls::server().map_err(|error| error.to_string())?;
        let builder = match client_ca {
            Some(pem) => {
                builder.with_client_cert_verifier(Arc::new(IdentityVerifier::new(pem, self.allowed.clone())?))
            }
            None => builder.with_no_client_auth(),
        };
        let mut config =
            builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(Certificate::with_key(chain, key)?)));
        config.alpn_protocols = self.alpn.iter().map(|id| id.clone().into()).collect();
        if client_ca.is_some() {
            // A resumed session shows no certificate, and would outlive that certificate's expiry.
            config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        }
        Ok(config)
    }
}
