//! A request's query, what can be wrong with it, and the JSON that answers it.

use std::fmt::Display;
use std::net::AddrParseError;
use std::str::FromStr;

use hyper::StatusCode;
use serde::Serialize;

use crate::admin::http::{self, Request, Response};
use crate::controller::Gateway;
use crate::model::hostname::NameError;
use crate::model::text::Shown;
use crate::route::UnknownIngress;

pub struct Query(Vec<(String, String)>);

#[derive(Debug, thiserror::Error)]
pub enum BadRequest {
    #[error("`{0}` must be a whole number")]
    Number(&'static str),
    #[error("that is not a host name: {0}")]
    Host(#[from] NameError),
    #[error("`client` is not an IP address")]
    Client(#[from] AddrParseError),
    #[error(transparent)]
    Ingress(#[from] UnknownIngress),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("`{}` is no parameter here; there are: {}", Shown(.0), .1.join(", "))]
    Unknown(String, Vec<&'static str>),
    #[error("`{0}` is wrong: {1}")]
    Value(&'static str, String),
    #[error("the gateway knows no {} `{}`; `snigate status` lists those that it has", .0, Shown(.1))]
    NoSuch(&'static str, String),
    #[error("a cut wants at least one filter")]
    NoFilter,
    /// The request is right, and will get its answer later.
    #[error("{0}; ask again")]
    Unavailable(&'static str),
}

impl BadRequest {
    /// During an upgrade, the connections and the files may be the other process's at any moment.
    pub fn unless_settled(gateway: &Gateway) -> Result<(), Self> {
        if gateway.is_upgrading() { Err(Self::Unavailable("an upgrade is under way")) } else { Ok(()) }
    }

    pub fn response(self) -> Response {
        let status = if let Self::Unavailable(_) = self {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::BAD_REQUEST
        };
        http::text(status, format!("{self}\n"))
    }
}

impl Query {
    pub fn of(request: &Request) -> Self {
        Self(
            form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
        )
    }

    /// An empty value is no value.
    pub fn text(&self, key: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(given, _)| given == key)?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub fn refuse_all_but(&self, known: &[&'static str]) -> Result<(), BadRequest> {
        match self.0.iter().find(|(key, _)| !known.contains(&key.as_str())) {
            Some((key, _)) => Err(BadRequest::Unknown(key.clone(), known.to_vec())),
            None => Ok(()),
        }
    }

    /// A filter that is empty, or given twice, is refused: to pass over it would select too much.
    pub fn filter<T, E: Display>(
        &self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, BadRequest> {
        let wrong = |why: &dyn Display| BadRequest::Value(key, why.to_string());
        match (self.0.iter().filter(|(given, _)| given == key).count(), self.text(key)) {
            (0, _) => Ok(None),
            (1, Some(text)) => parse(text).map(Some).map_err(|error| wrong(&error)),
            (1, None) => Err(wrong(&"it is empty")),
            _ => Err(wrong(&"it is given more than once")),
        }
    }

    pub fn switch(&self, key: &'static str) -> Result<bool, BadRequest> {
        match self.text(key) {
            None => Ok(self.0.iter().any(|(given, _)| given == key)),
            Some("true" | "1") => Ok(true),
            Some("false" | "0") => Ok(false),
            Some(_) => Err(BadRequest::Value(key, "write true or false".to_owned())),
        }
    }

    pub fn number<T: FromStr>(&self, key: &'static str) -> Result<Option<T>, BadRequest> {
        self.text(key).map(str::parse).transpose().map_err(|_| BadRequest::Number(key))
    }
}

pub fn json(value: &impl Serialize) -> Result<Response, BadRequest> {
    let body = serde_json::to_string(value)?;
    Ok(http::respond(StatusCode::OK, "application/json", body + "\n"))
}
