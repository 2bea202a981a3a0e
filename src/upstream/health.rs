//! Active health checks. One runs for as long as a pool holds its [`Check`].

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible, PeerMisbehaved};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::MissedTickBehavior;
use tokio_rustls::client::TlsStream;

use super::backend::Background;
use super::endpoint::{Endpoint, Failure};
use super::{http_check, probe};
use crate::model::{CheckProtocol, HealthCheck, Hostname, ObjectId, ProxyVersion, Shown};
use crate::pki::tls;
use crate::sys::task::{Task, locked, within};
use crate::telemetry::log::throttled;

/// The second check comes up to this much early, so that the checks of many endpoints don't stay together.
const SPREAD: Duration = Duration::from_secs(1);
/// What a TLS handshake costs, in plain connects.
const HANDSHAKE_COST: u32 = 5;

#[derive(Clone, PartialEq)]
pub struct CheckConfig {
    pub backend: ObjectId,
    pub check: HealthCheck,
    pub proxy: Option<ProxyVersion>,
}

impl CheckConfig {
    /// What the endpoint is asked, without how often and how the answers count.
    fn question(&self) -> impl PartialEq {
        let HealthCheck { protocol, port, path, expect, server_name, .. } = &self.check;
        (protocol, port, path, expect, server_name, self.proxy)
    }
}

pub struct Check {
    pub config: CheckConfig,
    pub started: Instant,
    results: Arc<CheckResults>,
    _task: Task,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verdict {
    #[default]
    Unchecked,
    Healthy,
    Unhealthy,
}

struct CheckResults {
    /// Mirrors the tally's verdict, so that a connection takes no lock.
    verdict: AtomicU8,
    tally: Mutex<Tally>,
    background: Arc<Background>,
}

/// Turns results into a verdict.
#[derive(Clone, Default)]
struct Tally {
    verdict: Verdict,
    /// Whether the verdict comes from answers to this check's question. Until it does, one result decides.
    is_settled: bool,
    /// Results in a row that contradict the verdict.
    streak: u32,
    last_error: Option<Failure>,
}

impl Check {
    /// A check that replaces `old` starts from its verdict, so that a reload by itself moves no client.
    pub fn start(
        endpoint: Arc<Endpoint>,
        config: CheckConfig,
        old: Option<&Self>,
        background: &Arc<Background>,
    ) -> Self {
        let mut tally = old.map(|old| locked(&old.results.tally).clone()).unwrap_or_default();
        tally.is_settled &= old.is_some_and(|old| old.config.question() == config.question());
        let verdict = AtomicU8::new(tally.verdict as u8);
        let results = Arc::new(CheckResults { verdict, tally: tally.into(), background: background.clone() });
        let task = background.runtime.spawn(run(endpoint, config.clone(), results.clone()));
        Self { _task: task.into(), config, started: Instant::now(), results }
    }

    pub fn verdict(&self) -> Verdict {
        [Verdict::Unchecked, Verdict::Healthy, Verdict::Unhealthy]
            [usize::from(self.results.verdict.load(Relaxed))]
    }

    /// Takes the verdict of the process before this one, which has seen more results.
    pub(super) fn restore(&self, is_healthy: bool, last_error: Option<Failure>) {
        self.results.change(|tally| {
            let verdict = Verdict::of(is_healthy);
            let streak = (tally.is_settled && tally.verdict != verdict).into();
            *tally = Tally { verdict, is_settled: true, streak, last_error };
        });
    }

    /// Why the latest check failed, if it did.
    pub fn last_error(&self) -> Option<Failure> {
        locked(&self.results.tally).last_error.clone()
    }
}

impl Verdict {
    fn of(passed: bool) -> Self {
        if passed { Self::Healthy } else { Self::Unhealthy }
    }
}

impl CheckResults {
    /// Gives the verdict before the change, and the one after it.
    fn change(&self, change: impl FnOnce(&mut Tally)) -> (Verdict, Verdict) {
        let tally = &mut *locked(&self.tally);
        let before = tally.verdict;
        change(tally);
        self.verdict.store(tally.verdict as u8, Relaxed);
        if before == Verdict::Unchecked {
            self.background.first_verdicts.notify_waiters();
        }
        (before, tally.verdict)
    }
}

impl Tally {
    fn add(&mut self, error: Option<Failure>, check: &HealthCheck) {
        let result = Verdict::of(error.is_none());
        let threshold = if error.is_none() { check.healthy_threshold } else { check.unhealthy_threshold };
        self.last_error = error;
        self.streak += 1;
        if !self.is_settled || result == self.verdict || self.streak >= threshold {
            self.verdict = result;
            self.is_settled = true;
            self.streak = 0;
        }
    }
}

async fn run(endpoint: Arc<Endpoint>, config: CheckConfig, results: Arc<CheckResults>) {
    let interval = config.check.interval;
    let second = interval - SPREAD.min(interval / 2).mul_f64(rand::random());
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + second, interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let is_tls = matches!(config.check.protocol, CheckProtocol::Tls | CheckProtocol::Https);
    // Another port says nothing of the one that clients failed at.
    let is_at_own_port = endpoint.addr.at_port(config.check.port).as_ref() == Some(&endpoint.addr);
    let mut passed = false;
    loop {
        let budget = if passed { &results.background.passing } else { &results.background.failing };
        let slot = budget.acquire(&config.backend, if is_tls { HANDSHAKE_COST } else { 1 }).await;
        let error = check(&endpoint, &config).await.err();
        drop(slot);
        if !error.as_ref().is_some_and(|error| endpoint.is_blameless_for(error)) {
            passed = error.is_none();
            if passed && is_at_own_port {
                endpoint.note_check_passed(is_tls);
            }
            let change = results.change(|tally| tally.add(error.as_ref().map(Failure::now), &config.check));
            log_change(&endpoint, change, error);
        }
        ticks.tick().await;
    }
}

fn log_change(endpoint: &Endpoint, (before, after): (Verdict, Verdict), error: Option<io::Error>) {
    let deployment_config = Shown(&endpoint.backend.name);
    let endpoint = &endpoint.addr;
    match error {
        _ if before == after => {}
        Some(error) => throttled!(warn, %deployment_config, %endpoint, %error, "endpoint is unhealthy"),
        None if before == Verdict::Unchecked => {}
        None => throttled!(info, %deployment_config, %endpoint, "endpoint is healthy again"),
    }
}

async fn check(endpoint: &Endpoint, config: &CheckConfig) -> io::Result<()> {
    let name = config.check.server_name.as_ref();
    let no_ports = || io::Error::other("the check has a `port`, and this endpoint has no ports");
    let address = endpoint.addr.at_port(config.check.port).ok_or_else(no_ports)?;
    let started = Instant::now();
    let connected = within(config.check.timeout, probe::connect(&address, config.proxy, name)).await;
    // An unhealthy endpoint gets no client, so only its check can find that its name has moved.
    let stream = connected.inspect_err(|_| endpoint.look_up_again())?;
    let host = || match (name, address.as_ip()) {
        (Some(name), _) => name.to_string(),
        // A Host has no zone.
        (None, Some(addr)) => SocketAddr::new(addr.ip(), addr.port()).to_string(),
        (None, None) => "localhost".to_owned(),
    };
    let exchange = async {
        match config.check.protocol {
            CheckProtocol::Tcp => Ok(()),
            CheckProtocol::Tls => check_tls(stream, name).await,
            CheckProtocol::Http => http_check::run(stream, &host(), &config.check).await,
            CheckProtocol::Https => {
                http_check::run(handshake(stream, name).await?, &host(), &config.check).await
            }
        }
    };
    within(config.check.timeout.saturating_sub(started.elapsed()), exchange).await
}

async fn handshake(stream: TcpStream, name: Option<&Hostname>) -> io::Result<TlsStream<TcpStream>> {
    probe::handshake(stream, name, tls::checking_client().map_err(io::Error::other)?.into()).await
}

async fn check_tls(stream: TcpStream, name: Option<&Hostname>) -> io::Result<()> {
    // The handshake is finished and closed in order, so that the backend logs no error.
    match handshake(stream, name).await {
        Ok(mut stream) => stream.shutdown().await.or(Ok(())),
        // The endpoint speaks TLS, though not with us: it may want a client certificate, or have an odd one itself.
        Err(error) => match tls::cause(&error) {
            Some(AlertReceived(_) | PeerIncompatible(_) | PeerMisbehaved(_) | InvalidCertificate(_)) => {
                Ok(())
            }
            _ => Err(error),
        },
    }
}
