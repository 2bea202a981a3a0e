//! Active health checks. One runs for as long as a pool holds its [`Check`].

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST, USER_AGENT};
use hyper_util::rt::TokioIo;
use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::MissedTickBehavior;
use tokio_rustls::client::TlsStream;

use super::backend::Background;
use super::endpoint::{Endpoint, Failure};
use super::probe;
use crate::model::{CheckProtocol, HealthCheck, Hostname, ObjectId, ProxyVersion, Shown, with_causes};
use crate::pki::tls;
use crate::sys::task::{Task, locked, within};
use crate::telemetry::log::throttled;

/// The first checks are spread over this long, so that those of many endpoints don't come together.
const SPREAD: Duration = Duration::from_secs(1);
/// What a TLS handshake costs, in plain connects.
const HANDSHAKE_COST: u32 = 5;
/// Bounds what an endpoint can make a check hold.
const MAX_HEAD_BYTES: usize = 64 * 1024;

#[derive(Clone, PartialEq)]
pub struct CheckConfig {
    pub backend: ObjectId,
    pub check: HealthCheck,
    pub proxy: Option<ProxyVersion>,
}

pub struct Check {
    pub config: CheckConfig,
    verdict: Arc<CheckResult>,
    _task: Task,
}

struct CheckResult {
    healthy: AtomicBool,
    last_error: Mutex<Option<Failure>>,
}

impl Check {
    pub fn start(
        endpoint: Arc<Endpoint>,
        config: CheckConfig,
        healthy: bool,
        background: &Arc<Background>,
    ) -> Self {
        let verdict = Arc::new(CheckResult { healthy: healthy.into(), last_error: Mutex::default() });
        let task =
            background.runtime.spawn(run(endpoint, config.clone(), verdict.clone(), background.clone()));
        Self { _task: task.into(), config, verdict }
    }

    pub fn is_healthy(&self) -> bool {
        self.verdict.healthy.load(Relaxed)
    }

    /// Takes the verdict of the process before this one, which has seen more results.
    pub(super) fn restore(&self, is_healthy: bool, last_error: Option<Failure>) {
        self.verdict.healthy.store(is_healthy, Relaxed);
        *locked(&self.verdict.last_error) = last_error;
    }

    /// Why the latest check failed, if it did.
    pub fn last_error(&self) -> Option<Failure> {
        locked(&self.verdict.last_error).clone()
    }
}

async fn run(
    endpoint: Arc<Endpoint>,
    config: CheckConfig,
    verdict: Arc<CheckResult>,
    background: Arc<Background>,
) {
    tokio::time::sleep(config.check.interval.min(SPREAD).mul_f64(rand::random())).await;
    let mut ticks = tokio::time::interval(config.check.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // Results in a row that contradict the verdict.
    let mut streak = 0;
    let mut passed = false;
    let units = match config.check.protocol {
        CheckProtocol::Tcp | CheckProtocol::Http => 1,
        CheckProtocol::Tls | CheckProtocol::Https => HANDSHAKE_COST,
    };
    loop {
        ticks.tick().await;
        let budget = if passed { &background.passing } else { &background.failing };
        let slot = budget.acquire(&config.backend, units).await;
        let error = within(config.check.timeout, check(&endpoint, &config)).await.err();
        drop(slot);
        if error.as_ref().is_some_and(|error| endpoint.is_blameless_for(error)) {
            continue;
        }
        passed = error.is_none();
        // Another port says nothing of the one that clients failed at.
        if passed && endpoint.addr.at_port(config.check.port).as_ref() == Some(&endpoint.addr) {
            endpoint.note_connected();
        }
        *locked(&verdict.last_error) = error.as_ref().map(Failure::now);
        streak = if passed == verdict.healthy.load(Relaxed) { 0 } else { streak + 1 };
        if streak < if passed { config.check.healthy_threshold } else { config.check.unhealthy_threshold } {
            continue;
        }
        streak = 0;
        verdict.healthy.store(passed, Relaxed);
        let deployment_config = Shown(&endpoint.backend.name);
        let endpoint = &endpoint.addr;
        match error {
            Some(error) => throttled!(warn, %deployment_config, %endpoint, %error, "endpoint is unhealthy"),
            None => throttled!(info, %deployment_config, %endpoint, "endpoint is healthy again"),
        }
    }
}

async fn check(endpoint: &Endpoint, config: &CheckConfig) -> io::Result<()> {
    let name = config.check.server_name.as_ref();
    let no_ports = || io::Error::other("the check has a `port`, and this endpoint has no ports");
    let address = endpoint.addr.at_port(config.check.port).ok_or_else(no_ports)?;
    let stream = probe::connect(&address, config.proxy, name).await?;
    let host = || match (name, address.as_ip()) {
        (Some(name), _) => name.to_string(),
        // A Host has no zone.
        (None, Some(addr)) => SocketAddr::new(addr.ip(), addr.port()).to_string(),
        (None, None) => "localhost".to_owned(),
    };
    match config.check.protocol {
        CheckProtocol::Tcp => Ok(()),
        CheckProtocol::Tls => check_tls(stream, name).await,
        CheckProtocol::Http => check_http(stream, &host(), &config.check.path).await,
        CheckProtocol::Https => check_http(handshake(stream, name).await?, &host(), &config.check.path).await,
    }
}

async fn handshake(stream: TcpStream, name: Option<&Hostname>) -> io::Result<TlsStream<TcpStream>> {
    let config = tls::unverifying_client(Arc::default()).map_err(io::Error::other)?.with_no_client_auth();
    probe::handshake(stream, name, Arc::new(config)).await
}

async fn check_tls(stream: TcpStream, name: Option<&Hostname>) -> io::Result<()> {
    // The handshake is finished and closed in order, so that the backend logs no error.
    match handshake(stream, name).await {
        Ok(mut stream) => stream.shutdown().await.or(Ok(())),
        // The endpoint speaks TLS, though not with us: it may want a client certificate, or have an odd one itself.
        Err(error) => match tls::cause(&error) {
            Some(AlertReceived(_) | PeerIncompatible(_) | InvalidCertificate(_)) => Ok(()),
            _ => Err(error),
        },
    }
}

/// Passes for a status from 200 to 399. The body isn't read.
async fn check_http(stream: impl AsyncRead + AsyncWrite + Unpin, host: &str, path: &str) -> io::Result<()> {
    let request = Request::get(path)
        .header(HOST, host)
        .header(USER_AGENT, concat!("snigate/", env!("CARGO_PKG_VERSION")))
        .header(CONNECTION, "close")
        .body(Empty::<Bytes>::new())
        .map_err(io::Error::other)?;
    let failed = |error: hyper::Error| {
        io::Error::other(format!("GET {path} got no HTTP answer: {}", with_causes(&error)))
    };
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(failed)?;
    let status = async { sender.send_request(request).await.map(|response| response.status()) };
    match tokio::join!(status, connection).0.map_err(failed)? {
        status if status.is_success() || status.is_redirection() => Ok(()),
        status => Err(io::Error::other(format!("GET {path} answered {status}"))),
    }
}
