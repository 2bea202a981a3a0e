//! HTTPS for ACME. It notes `Retry-After` on refusals, which the ACME library doesn't pass on.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Limited;
use hyper::header::RETRY_AFTER;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use jiff::Timestamp;
use rustls::{ClientConfig, RootCertStore};

use crate::pki::tls;
use crate::sys::task::locked;

const MAX_BODY_BYTES: usize = 1 << 20;
/// The longest that Let's Encrypt asks for is a week.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("the system has no trusted certificates ({0}); give `--acme-ca`")]
    NoSystemRoots(std::io::Error),
}

#[derive(Clone)]
pub struct AcmeClient {
    inner: Client<HttpsConnector<HttpConnector>, BodyWrapper<Bytes>>,
    retry_after: Arc<Mutex<Option<Timestamp>>>,
}

impl AcmeClient {
    /// Without `roots` it trusts the system's.
    pub fn new(roots: Option<&RootCertStore>) -> Result<Self, ClientError> {
        let connector = match roots {
            Some(roots) => {
                let builder = ClientConfig::builder_with_provider(tls::provider())
                    .with_safe_default_protocol_versions()?;
                HttpsConnectorBuilder::new()
                    .with_tls_config(builder.with_root_certificates(roots.clone()).with_no_client_auth())
            }
            None => HttpsConnectorBuilder::new()
                .with_provider_and_native_roots(tls::provider())
                .map_err(ClientError::NoSystemRoots)?,
        };
        let inner =
            Client::builder(TokioExecutor::new()).build(connector.https_only().enable_http1().build());
        Ok(Self { inner, retry_after: Arc::default() })
    }

    /// Until when the server has asked to be left alone.
    pub fn retry_after(&self) -> Option<Timestamp> {
        *locked(&self.retry_after)
    }
}

impl HttpClient for AcmeClient {
    fn request(
        &self,
        request: hyper::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let (response, noted) = (self.inner.request(request), self.retry_after.clone());
        Box::pin(async move {
            let response = response.await.map_err(|error| Error::Other(error.into()))?;
            let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            if let Some(wait) = header.filter(|_| !response.status().is_success()).and_then(parse_wait) {
                *locked(&noted) = Some(Timestamp::now() + wait.min(LONGEST_WAIT));
            }
            Ok(response.map(|body| Limited::new(body, MAX_BODY_BYTES)).into())
        })
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn parse_wait(header: &str) -> Option<Duration> {
    let until = || httpdate::parse_http_date(header).ok()?.duration_since(std::time::SystemTime::now()).ok();
    header.trim().parse().ok().map(Duration::from_secs).or_else(until)
}
