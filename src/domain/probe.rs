//! A real handshake with one endpoint: which certificate does it serve, and does it demand one?

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

use super::reconcile::{ClientCheck, ProbeHandshake};
use crate::model::Hostname;
use crate::pki::Certificate;
use crate::pki::tls;
use crate::sys;
use crate::sys::task::within;
use crate::upstream::ProbeTarget;
use crate::upstream::probe::{ask_for_tls, connect, handshake, was_accepted};

/// How long the connect and the handshake may take together.
const DEADLINE: Duration = Duration::from_secs(5);
/// Under TLS 1.3 a refusal comes a round trip after the handshake seems done.
const REFUSAL_WAIT: Duration = Duration::from_secs(2);
/// What nginx, Apache and others answer to a request that lacks a certificate.
const HTTP_REFUSALS: [u16; 5] = [400, 401, 403, 495, 496];

/// With `enforced` it waits to see whether the endpoint refuses a client without a certificate.
pub async fn probe(target: &ProbeTarget, host: &Hostname, enforced: bool) -> io::Result<ProbeHandshake> {
    let direct = Probe { target, host, enforced, preamble: false, alpn: &target.offer.alpn };
    if !target.offer.postgres {
        return direct.run().await;
    }
    // An ingress that takes PostgreSQL lets in three kinds of client. The endpoint need not speak to each, but must refuse each that it does.
    let postgresql = ["postgresql".into()];
    let ways = [Probe { preamble: true, ..direct }, direct, Probe { alpn: &postgresql, ..direct }];
    let mut demanded = None;
    let mut errors = Vec::new();
    for way in ways {
        match way.run().await {
            Ok(handshake) if enforced && handshake.demands_identity() => demanded = Some(handshake),
            Ok(handshake) => return Ok(handshake),
            Err(error) if sys::is_shortage(&error) || error.kind() == io::ErrorKind::ConnectionRefused => {
                return Err(error);
            }
            // Silence doesn't show that such a client would be refused.
            Err(error) if enforced && error.kind() == io::ErrorKind::TimedOut => return Err(error),
            Err(error) => errors.push(error.to_string()),
        }
    }
    errors.truncate(2);
    demanded.ok_or_else(|| {
        io::Error::other(format!("with PostgreSQL's preamble, {}", errors.join("; without it, ")))
    })
}

#[derive(Clone, Copy)]
struct Probe<'a> {
    target: &'a ProbeTarget,
    host: &'a Hostname,
    enforced: bool,
    preamble: bool,
    alpn: &'a [Arc<str>],
}

impl Probe<'_> {
    async fn run(&self) -> io::Result<ProbeHandshake> {
        let shown = Arc::new(OnceLock::new());
        let asked = Arc::new(NoCertificate::default());
        let mut config = tls::unverifying_client(shown.clone())
            .map_err(io::Error::other)?
            .with_client_cert_resolver(asked.clone());
        config.alpn_protocols = self.alpn.iter().map(|id| id.as_bytes().into()).collect();
        let open = async {
            let mut stream = connect(&self.target.addr, self.target.proxy, Some(self.host)).await?;
            if self.preamble {
                ask_for_tls(&mut stream).await?;
            }
            handshake(stream, Some(self.host), Arc::new(config)).await
        };
        let opened = within(DEADLINE, open).await;
        let Some(der) = shown.get() else {
            let error = opened.err().unwrap_or_else(|| io::Error::other("it showed no certificate"));
            return Err(if self.target.proxy.is_some() { blame_header(error) } else { error });
        };
        let was_asked = asked.0.load(Relaxed);
        let mut clients = if was_asked { ClientCheck::Unproven } else { ClientCheck::NeverAsks };
        match opened {
            Err(error) if was_asked && is_alert(&error) => clients = ClientCheck::Demands,
            Err(_) => {}
            Ok(mut stream) => {
                if self.enforced && was_asked {
                    clients = self.await_refusal(&mut stream).await;
                }
                let _ = timeout(REFUSAL_WAIT, stream.shutdown()).await;
            }
        }
        Ok(ProbeHandshake { certificate: Certificate::from_der(der).map_err(io::Error::other)?, clients })
    }

    async fn await_refusal(&self, stream: &mut TlsStream<TcpStream>) -> ClientCheck {
        let may_be_http =
            !self.preamble && stream.get_ref().1.alpn_protocol().is_none_or(|id| id == b"http/1.1");
        match timeout(REFUSAL_WAIT, stream.read(&mut [0])).await {
            // Only an alert is a refusal: a plain close may come from a server that would have served us.
            Ok(Err(error)) if is_alert(&error) => ClientCheck::Demands,
            Ok(Ok(1..)) => ClientCheck::ServesAnybody,
            Err(_) if may_be_http => match timeout(REFUSAL_WAIT, self.http_status(stream)).await {
                Ok(Ok(Some(status))) if HTTP_REFUSALS.contains(&status) => ClientCheck::RefusesInHttp(status),
                Ok(Ok(Some(_))) => ClientCheck::ServesAnybody,
                _ => ClientCheck::Unproven,
            },
            _ => ClientCheck::Unproven,
        }
    }

    async fn http_status(&self, stream: &mut TlsStream<TcpStream>) -> io::Result<Option<u16>> {
        let request = format!(
            "HEAD / HTTP/1.1\r\nHost: {}\r\nUser-Agent: snigate\r\nConnection: close\r\n\r\n",
            self.host
        );
        stream.write_all(request.as_bytes()).await?;
        let mut start = [0; "HTTP/1.1 200".len()];
        stream.read_exact(&mut start).await?;
        Ok(String::from_utf8_lossy(&start)
            .strip_prefix("HTTP/1.")
            .and_then(|rest| rest.get(2..)?.parse().ok()))
    }
}

/// A workload that expects no PROXY header takes it for a bad hello.
fn blame_header(error: io::Error) -> io::Error {
    if tls::cause(&error).is_none() && !was_accepted(&error) && error.kind() != io::ErrorKind::UnexpectedEof {
        return error;
    }
    io::Error::other(format!(
        "{error}; it was sent a PROXY header, which a sidecar takes only with `--accept-proxy-protocol`"
    ))
}

fn is_alert(error: &io::Error) -> bool {
    matches!(tls::cause(error), Some(rustls::Error::AlertReceived(_)))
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
