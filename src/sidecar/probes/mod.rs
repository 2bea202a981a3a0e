//! Answers the kubelet for a workload that it can't reach, because that listens on loopback.
//!
//! Whoever reaches the Pod reaches this port, without TLS. So a request only picks one of the declared probes: nothing
//! of it goes to the workload, and nothing but the verdict comes back.

mod check;

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use self::check::Workload;
use crate::manifest::probe::Probe;
use crate::model::{ListenAddr, Shown, unmapped};
use crate::net::{Acceptor, BindError, bind};
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

/// The kubelet holds one connection for each probe. The rest is room for strays, before they push it out.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Default, clap::Args)]
pub struct Probes {
    /// Where the verdicts of --probe are given, in plain HTTP
    #[arg(long, env = "SNIGATE_PROBE_LISTEN", value_name = "ADDR", requires = "probe")]
    probe_listen: Option<ListenAddr>,

    /// A Kubernetes probe of the workload, which `GET /NAME` at --probe-listen carries out (repeatable)
    #[arg(
        long,
        env = "SNIGATE_PROBE",
        value_name = "NAME=JSON",
        value_delimiter = '\n',
        requires = "probe_listen"
    )]
    probe: Vec<Probe>,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbesError {
    #[error("two probes are named `{0}`")]
    SameName(String),
    #[error("{0}; this is `--probe-listen`")]
    Bind(#[from] BindError),
}

impl ProbesError {
    pub fn help(&self) -> &'static str {
        match self {
            Self::SameName(_) => "give each `--probe` a name of its own",
            Self::Bind(_) => "choose another address",
        }
    }
}

impl Probes {
    /// Answers until the runtime ends, and so through a drain. The workload expects a PROXY header at `proxy_port`.
    pub fn start(&self, proxy_port: Option<u16>) -> Result<(), ProbesError> {
        let Some(address) = self.probe_listen else { return Ok(()) };
        let mut by_path = HashMap::new();
        for probe in &self.probe {
            let prober = Prober { probe: probe.clone(), proxy_port, latest: Mutex::default() };
            if by_path.insert(format!("/{}", probe.name), Arc::new(prober)).is_some() {
                return Err(ProbesError::SameName(probe.name.clone()));
            }
        }
        tokio::spawn(serve(bind::listener(address)?, by_path.into()));
        tracing::info!(%address, "answering probes");
        Ok(())
    }

    /// The most descriptors that probes hold at once.
    pub fn descriptors(&self) -> usize {
        self.probe_listen.map_or(0, |_| 1 + MAX_CONNECTIONS + self.probe.len())
    }
}

type ProbersByPath = HashMap<String, Arc<Prober>>;

struct Prober {
    probe: Probe,
    proxy_port: Option<u16>,
    /// The verdict of the latest check, which is `None` while that is under way.
    latest: Mutex<Option<watch::Receiver<Option<bool>>>>,
}

impl Prober {
    /// Requests that overlap share one check, so no number of them makes more than one connection to the workload.
    async fn passes(self: &Arc<Self>, pod: IpAddr) -> bool {
        let mut verdict = {
            let mut latest = locked(&self.latest);
            latest.take_if(|verdict| verdict.borrow().is_some());
            latest.get_or_insert_with(|| self.clone().start_check(pod)).clone()
        };
        verdict.wait_for(Option::is_some).await.is_ok_and(|verdict| *verdict == Some(true))
    }

    fn start_check(self: Arc<Self>, pod: IpAddr) -> watch::Receiver<Option<bool>> {
        let (decided, verdict) = watch::channel(None);
        tokio::spawn(async move {
            let result = Workload { pod, proxy_port: self.proxy_port }.check(&self.probe).await;
            if let Err(error) = &result {
                let error = error.to_string();
                throttled!(warn, probe = self.probe.name, error = %Shown(&error), "probe failed");
            }
            decided.send_replace(Some(result.is_ok()));
        });
        verdict
    }
}

async fn serve(listener: TcpListener, probers: Arc<ProbersByPath>) {
    let handle = |(stream, _): (TcpStream, _), evictable| {
        let probers = probers.clone();
        async move {
            let _evictable = evictable;
            let Ok(own) = stream.local_addr().map(unmapped) else { return };
            let service = service_fn(|request| answer(request, &probers, own.ip()));
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_DEADLINE)
                .max_buf_size(MAX_HEAD_BYTES)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            let _ = connection.await;
        }
    };
    let acceptor = Acceptor::new("probes", MAX_CONNECTIONS);
    acceptor.run(|| listener.accept(), std::future::pending::<()>(), handle).await;
}

async fn answer(
    request: Request<Incoming>,
    probers: &ProbersByPath,
    pod: IpAddr,
) -> Result<Response<Empty<Bytes>>, Infallible> {
    let is_plain_get = request.method() == Method::GET && request.uri().query().is_none();
    let status = match probers.get(request.uri().path()).filter(|_| is_plain_get) {
        Some(prober) if prober.passes(pod).await => StatusCode::OK,
        Some(_) => StatusCode::SERVICE_UNAVAILABLE,
        None => StatusCode::NOT_FOUND,
    };
    let mut response = Response::new(Empty::new());
    *response.status_mut() = status;
    Ok(response)
}
