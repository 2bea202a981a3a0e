//! How to reach an ACME server: its settings, and an HTTPS client for it.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use data_encoding::BASE64URL_NOPAD;
use http_body_util::Limited;
use hyper::header::{RETRY_AFTER, USER_AGENT};
use hyper::{StatusCode, Uri};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioExecutor;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;

use crate::pki::{Fingerprint, tls};
use crate::sys::task::locked;

const MAX_BODY_BYTES: usize = 1 << 20;
/// The longest `Retry-After` that Let's Encrypt gives is a week.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

type AcmeRequest = hyper::Request<BodyWrapper<Bytes>>;

#[derive(Clone)]
pub struct AcmeSettings {
    pub directory: String,
    pub roots: Option<RootCertStore>,
    pub email: Option<String>,
    pub binding: Option<Binding>,
    pub profile: Option<String>,
    pub proxy: Option<Proxy>,
}

impl AcmeSettings {
    /// Changes with any setting that may have been why an order failed.
    pub fn digest(&self) -> Fingerprint {
        let roots = self.roots.iter().flat_map(|store| &store.roots);
        let roots: Vec<&[u8]> = roots.map(|root| root.subject_public_key_info.as_ref()).collect();
        let binding = self.binding.as_ref().map(|binding| (&binding.kid, &binding.key));
        let proxy = self.proxy.as_ref().map(|proxy| &proxy.variables);
        let all = (&self.directory, roots, &self.email, binding, &self.profile, proxy);
        Fingerprint::of(&serde_json::to_vec(&all).unwrap_or_default())
    }
}

/// An External Account Binding, which ties a new account to a customer of the CA.
#[derive(Clone)]
pub struct Binding {
    pub kid: String,
    pub key: Vec<u8>,
}

/// The message doesn't quote the file, which is a secret.
#[derive(Debug, thiserror::Error)]
#[error("it holds no key in base64")]
pub struct NotBase64;

impl Binding {
    /// `file` has the key in either base64 alphabet, padded or not.
    pub fn new(kid: String, file: &[u8]) -> Result<Self, NotBase64> {
        let text: String = encoding_rs::UTF_8.decode(file).0.split_whitespace().collect();
        let text = text.trim_end_matches('=').replace('+', "-").replace('/', "_");
        // Most decoders pass over the spare bits of the last letter, so a CA may have left some set.
        let mut base64 = BASE64URL_NOPAD.specification();
        base64.check_trailing_bits = false;
        let key = base64.encoding().ok().and_then(|base64| base64.decode(text.as_bytes()).ok());
        Ok(Self { kid, key: key.filter(|key| !key.is_empty()).ok_or(NotBase64)? })
    }
}

/// What `HTTPS_PROXY` and `NO_PROXY` say.
#[derive(Clone)]
pub struct Proxy {
    variables: (String, String),
    matcher: Arc<Matcher>,
}

/// The message doesn't quote the value, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("`HTTPS_PROXY` is not the URL of an HTTP proxy")]
pub struct NotHttpProxy;

impl Proxy {
    /// A value that can't be used is an error unless `directory` is among the exceptions.
    pub fn new(url: String, exceptions: String, directory: &Uri) -> Result<Option<Self>, NotHttpProxy> {
        // The matcher applies `*` to names only, and not to addresses.
        if exceptions.split(',').any(|exception| exception.trim() == "*") {
            return Ok(None);
        }
        let matcher = |url: &str, exceptions: &str| Matcher::builder().https(url).no(exceptions).build();
        let proxy = matcher(&url, "").intercept(directory);
        if proxy.is_some_and(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https"))) {
            let matcher = Arc::new(matcher(&url, &exceptions));
            return Ok(Some(Self { matcher, variables: (url, exceptions) }));
        }
        let is_needed = matcher("any.invalid", &exceptions).intercept(directory).is_some();
        if is_needed { Err(NotHttpProxy) } else { Ok(None) }
    }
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

/// Notes each answer's status and `Retry-After`, which the ACME library doesn't pass on.
#[derive(Clone)]
pub struct AcmeClient {
    tls: ClientConfig,
    direct: Client<HttpsConnector<HttpConnector>, BodyWrapper<Bytes>>,
    proxy: Option<Proxy>,
    last_answer: Arc<Mutex<Option<AcmeAnswer>>>,
}

impl AcmeClient {
    pub fn new(settings: &AcmeSettings) -> io::Result<Self> {
        let builder = tls::client().map_err(io::Error::other)?;
        let tls = match &settings.roots {
            Some(roots) => builder.with_root_certificates(roots.clone()),
            None => builder.with_native_roots().map_err(|error| {
                io::Error::other(format!(
                    "the system has no trusted certificates ({error}); give `--acme-ca`"
                ))
            })?,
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
        let proxy = self.proxy.as_ref().and_then(|proxy| proxy.matcher.intercept(request.uri()));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_people_save_it() {
        let utf16: Vec<u8> = "\u{feff}-_-_AQ\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [&b"-_-_AQ"[..], b"-_-_AR", b"+/+/AQ==\n", b"\xef\xbb\xbf-_-_\r\nAQ==\r\n", &utf16] {
            assert_eq!(Binding::new(String::new(), file).unwrap().key, [0xfb, 0xff, 0xbf, 1]);
        }
        for file in ["", "\n", "key: abcd", "A"] {
            assert!(Binding::new(String::new(), file.as_bytes()).is_err(), "{file:?}");
        }
    }
}
