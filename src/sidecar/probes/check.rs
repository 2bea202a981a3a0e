//! Carries out one probe, and judges it as the kubelet would.

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::client::conn::{http1, http2};
use hyper::header::{
    ACCEPT, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue, LOCATION, TE, TRANSFER_ENCODING,
    USER_AGENT,
};
use hyper::http::response::Parts;
use hyper::{HeaderMap, Request};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use url::{Position, Url};

use crate::manifest::probe::{HttpGet, Probe, ProbeAction, Scheme};
use crate::model::{Address, ProxyVersion, with_causes};
use crate::pki::tls;
use crate::upstream::probe;

/// Workloads know a probe by the first word, and keep it out of their logs or let it past their checks.
const AGENT: &str = "kube-probe/snigate";
/// The kubelet gives up at this many redirects.
const MAX_REDIRECTS: usize = 10;
/// The kubelet reads this much of a body, and fails if it can't.
const MAX_BODY_BYTES: usize = 10 * 1024;
/// A `HealthCheckResponse` whose status is `SERVING` begins with this.
const SERVING: [u8; 2] = [0x08, 1];
/// A gRPC message follows a flag for compression and its length.
const GRPC_PREFIX_BYTES: usize = 5;

type CheckResult<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

pub struct Workload {
    /// The address at which the kubelet has reached the sidecar.
    pub pod: IpAddr,
    /// The port at which the workload expects a PROXY header.
    pub proxy_port: Option<u16>,
}

impl Workload {
    /// The error says why the probe has failed.
    pub async fn check(&self, probe: &Probe) -> Result<(), String> {
        let check = async {
            match &probe.action {
                ProbeAction::HttpGet(get) => self.check_http(get).await,
                ProbeAction::TcpSocket { port } => self.connect(port.get()).await.map(drop),
                ProbeAction::Grpc { port, service } => {
                    self.check_grpc(port.get(), service.as_deref().unwrap_or_default()).await
                }
            }
        };
        let timeout = Duration::from_secs(probe.timeout_seconds.get().into());
        match tokio::time::timeout(timeout, check).await {
            Ok(result) => result.map_err(|error| with_causes(&*error)),
            Err(_) => Err(format!("no answer within {timeout:?}")),
        }
    }

    /// Another container of the Pod may listen on the Pod's address alone, where the kubelet would have found it.
    async fn connect(&self, port: u16) -> CheckResult<TcpStream> {
        let proxy = (self.proxy_port == Some(port)).then_some(ProxyVersion::V2);
        let at =
            async |ip: IpAddr| probe::connect(&Address::Ip(SocketAddr::new(ip, port)), proxy, None).await;
        let connected = match at(Ipv4Addr::LOCALHOST.into()).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => at(self.pod).await,
            connected => connected,
        };
        Ok(connected.map_err(|error| format!("can't connect to port {port}: {error}"))?)
    }

    /// Passes for a status from 200 to 399. A redirect is followed if it keeps to the Pod's address.
    async fn check_http(&self, get: &HttpGet) -> CheckResult {
        let scheme = if get.scheme == Scheme::Https { "https" } else { "http" };
        let path = get.path.strip_prefix('/').unwrap_or(&get.path);
        let mut url =
            Url::parse(&format!("{scheme}://{}/{path}", SocketAddr::new(self.pod, get.port.get())))?;
        let mut headers = get.headers()?;
        for (name, default) in [(USER_AGENT, AGENT), (ACCEPT, "*/*"), (CONNECTION, "close")] {
            headers.try_entry(&name)?.or_try_insert(HeaderValue::from_static(default))?;
        }
        // An empty value is how a probe leaves one of these out.
        for name in [USER_AGENT, ACCEPT, HOST] {
            if headers.get(&name).is_some_and(HeaderValue::is_empty) {
                headers.remove(name);
            }
        }
        for _ in 0..MAX_REDIRECTS {
            let Parts { status, headers: answered, .. } = self.get(&url, headers.clone()).await?;
            let is_followed = matches!(status.as_u16(), 301..=303 | 307 | 308);
            let Some(location) = answered.get(LOCATION).filter(|_| is_followed) else {
                let has_passed = status.is_success() || status.is_redirection();
                return if has_passed {
                    Ok(())
                } else {
                    Err(format!("GET {} answered {status}", url.path()).into())
                };
            };
            let location = String::from_utf8_lossy(location.as_bytes());
            let next = url.join(&location)?;
            if next.host() != url.host() {
                return Ok(());
            }
            // A declared `Host` holds only through relative redirects.
            if Url::parse(&location).is_ok() {
                headers.remove(HOST);
            }
            url = next;
        }
        Err(format!("stopped after {MAX_REDIRECTS} redirects").into())
    }

    async fn get(&self, url: &Url, mut headers: HeaderMap) -> CheckResult<Parts> {
        headers.try_entry(HOST)?.or_try_insert(url[Position::BeforeHost..Position::AfterPort].parse()?)?;
        let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery]).body(Empty::new())?;
        *request.headers_mut() = headers;
        match (url.scheme(), url.port_or_known_default()) {
            ("http", Some(port)) => exchange(self.connect(port).await?, request).await,
            ("https", Some(port)) => {
                let config = tls::checking_client()?;
                exchange(probe::handshake(self.connect(port).await?, None, config.into()).await?, request)
                    .await
            }
            (scheme, _) => Err(format!("can't follow a redirect to the scheme {scheme}").into()),
        }
    }

    /// Passes if `grpc.health.v1.Health/Check` answers `SERVING`.
    async fn check_grpc(&self, port: u16, service: &str) -> CheckResult {
        let request =
            Request::post(format!("http://{}/grpc.health.v1.Health/Check", SocketAddr::new(self.pod, port)))
                .header(CONTENT_TYPE, "application/grpc")
                .header(TE, "trailers")
                .header(USER_AGENT, AGENT)
                .body(Full::new(health_request(service)))?;
        let stream = TokioIo::new(self.connect(port).await?);
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        let call = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            CheckResult::Ok((head, Limited::new(body, MAX_BODY_BYTES).collect().await?))
        };
        let (head, body) = drive(call, connection).await?;
        // An error comes without a body, and so with its status among the headers.
        let Some(status) = body.trailers().unwrap_or(&head.headers).get("grpc-status") else {
            return Err(format!("the answer, {}, has no gRPC status", head.status).into());
        };
        if status != "0" {
            return Err(format!("the health check ended with the gRPC status {status:?}").into());
        }
        match body.to_bytes().get(GRPC_PREFIX_BYTES..) {
            Some(message) if message.starts_with(&SERVING) => Ok(()),
            _ => Err("the service is not SERVING".into()),
        }
    }
}

/// Gives the head of the response, once the start of its body has come too.
async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Empty<Bytes>>,
) -> CheckResult<Parts> {
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    let call = async move {
        let (head, mut body) = sender.send_request(request).await?.into_parts();
        // A body without a length ends with its connection, and the kubelet needs no `close_notify` before that.
        let may_be_cut =
            ![CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| head.headers.contains_key(name));
        let mut read = 0;
        while read < MAX_BODY_BYTES {
            match body.frame().await {
                Some(Ok(frame)) => read += frame.data_ref().map_or(0, Bytes::len),
                Some(Err(error)) if !may_be_cut => return Err(error.into()),
                _ => break,
            }
        }
        Ok(head)
    };
    drive(call, connection).await
}

/// Runs `connection` for as long as `call` needs it. If the connection fails, so does the call.
async fn drive<T>(call: impl Future<Output = T>, connection: impl Future) -> T {
    let connection = async {
        connection.await;
        std::future::pending().await
    };
    tokio::select! {
        result = call => result,
        never = connection => never,
    }
}

/// A `HealthCheckRequest`, whose one field is the service's name, in gRPC's framing.
fn health_request(service: &str) -> Bytes {
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.extend(service.as_bytes());
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
}
