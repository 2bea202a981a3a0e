//! Which `Host` the admin address answers. A web page can have its own name resolve to this address, and
//! so read it from a browser. Such a request still carries the page's name.

use hyper::header::HOST;
use hyper::{StatusCode, Version};

use super::http::{self, Request, Response};
use crate::model::address::{Host, HostPort};
use crate::model::hostname::Hostname;

/// `None` if the request names only IP addresses, `localhost`, or hosts among `allowed`.
pub fn refusal(request: &Request, allowed: &[Hostname]) -> Option<Response> {
    let headers = request.headers.get_all(HOST).iter().map(|header| header.to_str().unwrap_or_default());
    let mut hosts = Vec::from_iter(headers);
    // HTTP/1.0 may leave the header out, which no browser does.
    if hosts.len() > 1 || (hosts.is_empty() && request.version != Version::HTTP_10) {
        return Some(http::text(
            StatusCode::BAD_REQUEST,
            "send one Host header, such as `Host: localhost`\n",
        ));
    }
    hosts.extend(request.uri.authority().map(|authority| authority.as_str()));
    hosts.into_iter().find_map(|host| match host.parse() {
        Ok(HostPort { host: Host::Name(name), .. }) => {
            let name = name.trim_end_matches('.');
            let is_allowed = name == "localhost" || allowed.iter().any(|allowed| allowed.as_str() == name);
            let why = || format!("this address doesn't answer for that name; ask by IP address, or run the gateway with `--admin-host {name}`\n");
            (!is_allowed).then(|| http::text(StatusCode::FORBIDDEN, why()))
        }
        Ok(HostPort { host: Host::Ip(_) | Host::Scoped(_), .. }) => None,
        _ => Some(http::text(StatusCode::BAD_REQUEST, "the Host is neither a name nor an IP address\n")),
    })
}
