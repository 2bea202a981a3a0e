//! HTTPS for ACME. It notes each answer's status and `Retry-After`, which the ACME library doesn't pass on.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Limited;
use hyper::header::{RETRY_AFTER, USER_AGENT};
use hyper::{StatusCode, Uri};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioExecutor;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use rustls::ClientConfig;
use serde::de::DeserializeOwned;

use super::acme_settings::{AcmeSettings, Proxy};
use crate::pki::tls;
use crate::sys::task::locked;

const MAX_BODY_BYTES: usize = 1 << 20;
/// The longest `Retry-After` that Let's Encrypt gives is a week.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

type AcmeRequest = hyper::Request<BodyWrapper<Bytes>>;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("the system has no trusted certificates ({0}); give `--acme-ca`")]
    NoSystemRoots(std::io::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("through the proxy {proxy} of `HTTPS_PROXY`")]
struct ProxyError {
    proxy: Uri,
    source: hyper_util::client::legacy::Error,
}

#[derive(Clone, Copy, Debug)]
pub struct AcmeAnswer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
}

#[derive(Clone)]
pub struct AcmeClient {
    tls: ClientConfig,
    direct: Client<HttpsConnector<HttpConnector>, BodyWrapper<Bytes>>,
    proxy: Option<Proxy>,
    last_answer: Arc<Mutex<Option<AcmeAnswer>>>,
}

impl AcmeClient {
    pub fn new(settings: &AcmeSettings) -> Result<Self, ClientError> {
        let builder =
            ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
        let tls = match &settings.roots {
            Some(roots) => builder.with_root_certificates(roots.clone()),
            None => builder.with_native_roots().map_err(ClientError::NoSystemRoots)?,
        }
        .with_no_client_auth();
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_only();
        let direct = Client::builder(TokioExecutor::new()).build(connector.enable_http1().build());
        Ok(Self { tls, direct, proxy: settings.proxy.clone(), last_answer: Arc::default() })
    }

    /// `None` if the last request got no answer.
    pub fn last_answer(&self) -> Option<AcmeAnswer> {
        *locked(&self.last_answer)
    }

    /// Fetches what needs no account.
    pub async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T, Error> {
        let request = hyper::Request::get(url)
            .header(USER_AGENT, concat!("snigate/", env!("CARGO_PKG_VERSION")))
            .body(BodyWrapper::default())?;
        let mut response = self.request(request).await?;
        if !response.parts.status.is_success() {
            return Err(Error::Other(format!("the CA answered {}", response.parts.status).into()));
        }
        Ok(serde_json::from_slice(&response.body.into_bytes().await.map_err(Error::Other)?)?)
    }

    fn tunnel(&self, proxy: &Intercept, request: AcmeRequest) -> ResponseFuture {
        let https = || HttpsConnectorBuilder::new().with_tls_config(self.tls.clone());
        let mut tunnel = Tunnel::new(proxy.uri().clone(), https().https_or_http().enable_http1().build());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let connector = https().https_only().enable_http1().wrap_connector(tunnel);
        Client::builder(TokioExecutor::new()).build(connector).request(request)
    }
}

impl HttpClient for AcmeClient {
    fn request(
        &self,
        request: AcmeRequest,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let proxy = self.proxy.as_ref().and_then(|proxy| proxy.intercept(request.uri()));
        let response = match &proxy {
            Some(proxy) => self.tunnel(proxy, request),
            None => self.direct.request(request),
        };
        let noted = self.last_answer.clone();
        *locked(&noted) = None;
        Box::pin(async move {
            let response = response.await.map_err(|source| match proxy {
                Some(proxy) => Error::Other(ProxyError { proxy: proxy.uri().clone(), source }.into()),
                None => Error::Other(source.into()),
            })?;
            let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            let retry_after = header.and_then(parse_wait).map(|wait| wait.min(LONGEST_WAIT));
            *locked(&noted) = Some(AcmeAnswer { status: response.status(), retry_after });
            let mut response = BytesResponse::from(response.map(|body| Limited::new(body, MAX_BODY_BYTES)));
            // The ACME library adds this header to the date unchecked, and panics on a huge one.
            response.parts.headers.remove(RETRY_AFTER);
            Ok(response)
        })
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn parse_wait(header: &str) -> Option<Duration> {
    let until = || httpdate::parse_http_date(header).ok()?.duration_since(std::time::SystemTime::now()).ok();
    header.trim().parse().ok().map(Duration::from_secs).or_else(until)
}
