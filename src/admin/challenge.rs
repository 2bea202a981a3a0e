//! The plain HTTP listener: it answers ACME challenges, and sends everything else to HTTPS.

use hyper::StatusCode;
use hyper::header::{HOST, HeaderValue, LOCATION};

use crate::admin::http::{self, Request, Response};
use crate::controller::Gateway;
use crate::model::hostname::Hostname;
use crate::protocol::http::CHALLENGE_PATH;

pub fn answer_challenge(gateway: &Gateway, request: &Request) -> Response {
    let not_found = || http::text(StatusCode::NOT_FOUND, "not found\n");
    if let Some(token) = request.uri.path().strip_prefix(CHALLENGE_PATH) {
        return gateway
            .domains
            .store()
            .challenge(token)
            .map_or_else(not_found, |answer| http::text(StatusCode::OK, answer));
    }
    let redirect = || {
        let host = request.headers.get(HOST)?.to_str().ok()?.split(':').next()?;
        let host =
            Hostname::parse(host).ok().filter(|host| gateway.dataplane.table().has_public_host(host))?;
        let path =
            request.uri.path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
        let mut response = http::text(StatusCode::PERMANENT_REDIRECT, "");
        response
            .headers_mut()
            .insert(LOCATION, HeaderValue::try_from(format!("https://{host}{}", path.unwrap_or("/"))).ok()?);
        Some(response)
    };
    redirect().unwrap_or_else(not_found)
}
