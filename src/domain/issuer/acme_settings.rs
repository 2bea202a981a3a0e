//! How to reach an ACME server, and what to ask of it.

use std::sync::Arc;

use data_encoding::BASE64URL_NOPAD;
use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rustls::RootCertStore;

use crate::pki::Fingerprint;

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

    pub fn intercept(&self, uri: &Uri) -> Option<Intercept> {
        self.matcher.intercept(uri)
    }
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
