//! A container's probe, in the fields of a Pod's manifest. The webhook hands it to the sidecar, which carries it out.

use std::fmt;
use std::num::{NonZeroU16, NonZeroU32};
use std::str::FromStr;

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::model::Shown;

const TIMEOUT: &str = "timeoutSeconds";

/// As text it is `NAME=JSON`.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// The path at which the sidecar gives the verdict, without its first `/`.
    pub name: String,
    pub action: ProbeAction,
    pub timeout_seconds: NonZeroU32,
}

/// No action has a `host`, so a probe can't lead the sidecar to another machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum ProbeAction {
    HttpGet(HttpGet),
    TcpSocket { port: NonZeroU16 },
    Grpc { port: NonZeroU16, service: Option<String> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpGet {
    pub port: NonZeroU16,
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    pub scheme: Scheme,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    http_headers: Vec<Header>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    #[default]
    Http,
    Https,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    value: String,
}

impl Probe {
    /// `fields` has one action, and may have a timeout.
    pub fn new(name: &str, mut fields: Map<String, Value>) -> Result<Self, String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_plain) {
            return Err("its name starts with a letter or a digit, and may also have - _ . and /".to_owned());
        }
        let timeout = fields.remove(TIMEOUT).map_or(Ok(NonZeroU32::MIN), NonZeroU32::deserialize);
        let timeout_seconds = timeout.map_err(|_| format!("`{TIMEOUT}` is a whole number from 1"))?;
        if fields.len() != 1 {
            return Err(format!(
                "write one of httpGet, tcpSocket and grpc, with no more than {TIMEOUT} beside it"
            ));
        }
        let action = ProbeAction::deserialize(Value::Object(fields)).map_err(|error| error.to_string())?;
        if let ProbeAction::HttpGet(get) = &action {
            get.headers()?;
        }
        Ok(Self { name: name.to_owned(), action, timeout_seconds })
    }

    #[cfg(feature = "kubernetes")]
    pub fn port(&self) -> u16 {
        match &self.action {
            ProbeAction::HttpGet(HttpGet { port, .. })
            | ProbeAction::TcpSocket { port }
            | ProbeAction::Grpc { port, .. } => port.get(),
        }
    }
}

impl HttpGet {
    pub fn headers(&self) -> Result<HeaderMap, String> {
        let mut headers = HeaderMap::new();
        for Header { name, value } in &self.http_headers {
            let parsed = HeaderName::from_str(name).ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let added = parsed.and_then(|(name, value)| headers.try_append(name, value).ok());
            added.ok_or_else(|| format!("the header `{}` can't be sent", Shown(name)))?;
        }
        Ok(headers)
    }
}

impl FromStr for Probe {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let example = r#"write it as in ready={"httpGet":{"port":8080,"path":"/ready"}}"#;
        let (name, json) = text.split_once('=').ok_or(example)?;
        Self::new(name, serde_json::from_str(json).map_err(|error| format!("{error}; {example}"))?)
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = serde_json::json!(self.action);
        fields[TIMEOUT] = self.timeout_seconds.get().into();
        // The kubelet expands `$(NAME)` and `$$` in a container's arguments, but not in a probe.
        write!(formatter, "{}={}", self.name, fields.to_string().replace('$', r"\u0024"))
    }
}
