//! A request's query, what can be wrong with it, and the JSON that answers it.

use std::fmt::Display;

use hyper::StatusCode;
use serde::Serialize;

use super::http::{self, HttpRequest, HttpResponse};
use crate::controller::Gateway;
use crate::model::Shown;

pub type QueryResult<T = HttpResponse> = Result<T, Rejection>;

pub struct Query(Vec<(String, String)>);

pub struct Rejection(StatusCode, String);

impl Rejection {
    pub fn bad(why: impl Display) -> Self {
        Self(StatusCode::BAD_REQUEST, format!("{why}\n"))
    }

    pub fn wrong(key: &str, why: impl Display) -> Self {
        Self::bad(format!("`{key}` is wrong: {why}"))
    }

    /// The request is right, and will get its answer later.
    pub fn for_now(why: &str) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("{why}; ask again\n"))
    }

    /// During an upgrade, the connections may be the other process's at any moment.
    pub fn unless_settled(gateway: &Gateway) -> QueryResult<()> {
        if gateway.is_moving_connections() { Err(Self::for_now("an upgrade is under way")) } else { Ok(()) }
    }

    pub fn response(self) -> HttpResponse {
        http::text(self.0, self.1)
    }
}

impl Query {
    pub fn of(request: &HttpRequest) -> Self {
        let query = request.uri.query().unwrap_or_default();
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    /// An empty value is no value.
    pub fn text(&self, key: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(given, _)| given == key)?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    /// Whether a parameter that may be given several times has this value among them.
    pub fn has(&self, key: &str, value: &str) -> bool {
        self.0.iter().any(|(given, its_value)| given == key && its_value.trim() == value.trim())
    }

    pub fn refuse_all_but(&self, known: &[&str]) -> QueryResult<()> {
        let Some((key, _)) = self.0.iter().find(|(key, _)| !known.contains(&&**key)) else { return Ok(()) };
        Err(Rejection::bad(format!("`{}` is no parameter here; there are: {}", Shown(key), known.join(", "))))
    }

    /// A filter that is empty, or given twice, is refused: to pass over it would select too much.
    pub fn filter<T, E: Display>(
        &self,
        key: &str,
        parse: fn(&str) -> Result<T, E>,
    ) -> QueryResult<Option<T>> {
        match (self.0.iter().filter(|(given, _)| given == key).count(), self.text(key)) {
            (0, _) => Ok(None),
            (1, Some(text)) => parse(text).map(Some).map_err(|error| Rejection::wrong(key, error)),
            (1, None) => Err(Rejection::wrong(key, "it is empty")),
            _ => Err(Rejection::wrong(key, "it is given more than once")),
        }
    }

    pub fn switch(&self, key: &str) -> QueryResult<bool> {
        match self.text(key) {
            None => Ok(self.0.iter().any(|(given, _)| given == key)),
            Some("true" | "1") => Ok(true),
            Some("false" | "0") => Ok(false),
            Some(_) => Err(Rejection::wrong(key, "write true or false")),
        }
    }

    pub fn number(&self, key: &str) -> QueryResult<Option<usize>> {
        let number = self.text(key).map(str::parse).transpose();
        number.map_err(|_| Rejection::bad(format!("`{key}` must be a whole number")))
    }
}

pub fn json(value: &impl Serialize) -> QueryResult {
    let body = serde_json::to_string(value).map_err(Rejection::bad)?;
    Ok(http::respond(StatusCode::OK, "application/json", body + "\n"))
}
