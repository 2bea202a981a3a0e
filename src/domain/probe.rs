//! A real handshake with one endpoint: which certificate does it serve, and does it demand one?

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::reconcile::Handshake;
use crate::model::ProxyVersion;
use crate::model::hostname::Hostname;
use crate::pki::Certificate;
use crate::pki::tls;
use crate::upstream::probe::{connect, handshake};

const DEADLINE: Duration = Duration::from_secs(5);
/// Under TLS 1.3 a refusal comes a round trip after the handshake seems done.
const REFUSAL_WAIT: Duration = Duration::from_secs(2);

/// With `enforced` it waits to see whether the endpoint refuses a client without a certificate.
pub async fn probe(
    addr: SocketAddr,
    proxy: Option<ProxyVersion>,
    host: &Hostname,
    enforced: bool,
) -> io::Result<Handshake> {
    let (shown, asked) = (Arc::new(OnceLock::new()), Arc::new(NoCertificate::default()));
    let config = tls::unverifying_client(shown.clone())
        .map_err(io::Error::other)?
        .with_client_cert_resolver(asked.clone());
    let exchange = async {
        let mut stream =
            handshake(connect(addr, proxy, Some(host)).await?, Some(host), Arc::new(config)).await?;
        if enforced && asked.0.load(Relaxed) {
            tokio::time::timeout(REFUSAL_WAIT, stream.read(&mut [0])).await.unwrap_or(Ok(0))?;
        }
        stream.shutdown().await
    };
    let ended = tokio::time::timeout(DEADLINE, exchange)
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    // Only an alert is a refusal: a plain close may come from a server that would have served us.
    let refused =
        ended.as_ref().is_err_and(|error| matches!(tls::cause(error), Some(rustls::Error::AlertReceived(_))));
    let Some(der) = shown.get() else {
        return Err(ended.err().unwrap_or_else(|| io::Error::other("it showed no certificate")));
    };
    Ok(Handshake {
        certificate: Certificate::from_der(der).map_err(io::Error::other)?,
        demands_identity: refused && asked.0.load(Relaxed),
    })
}

/// Notes that a certificate was asked for, and gives none.
#[derive(Debug, Default)]
struct NoCertificate(AtomicBool);

impl ResolvesClientCert for NoCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.store(true, Relaxed);
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}
