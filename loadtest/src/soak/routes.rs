//! The names that clients ask for, the backends behind them, and the manifests that say so.

use std::net::Ipv4Addr;

use crate::contender::manifests::{manifest, tls_route};

/// The network namespace is the run's own, so every port is free.
pub const MAIN_PORT: u16 = 8443;
/// An ingress with a short `helloTimeout`, which honest clients on a busy machine might miss.
pub const IMPATIENT_PORT: u16 = 8444;
/// An ingress with `forward`.
const FORWARD_PORT: u16 = 8445;

pub const RESOLVED_ENDPOINT: &str = "backend.soak.test";

/// A backend, by the byte that it greets with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Fixed,
    Blue,
    Green,
    Resolved,
    Named,
    Forwarded,
    Survivor,
    Mortal,
}

impl Site {
    pub const IMMORTAL: [Self; 7] =
        [Self::Fixed, Self::Blue, Self::Green, Self::Resolved, Self::Named, Self::Forwarded, Self::Survivor];

    pub fn port(self) -> u16 {
        9000 + self as u16
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn other_colour(self) -> Self {
        if self == Self::Blue { Self::Green } else { Self::Blue }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Fixed,
    /// Moved between blue and green by reloads.
    Moving,
    /// Its endpoint is a name in DNS.
    Resolved,
    /// Its endpoint is `$sni`.
    Named,
    /// It has an ingress of its own, which passes the hello on unread.
    Forwarded,
    /// The survivor and the mortal backend.
    Pair,
    Mortal,
}

impl Route {
    pub const ALL: [Self; 7] =
        [Self::Fixed, Self::Moving, Self::Resolved, Self::Named, Self::Forwarded, Self::Pair, Self::Mortal];

    pub fn host(self) -> String {
        format!("{self:?}.test").to_lowercase()
    }

    pub fn port(self) -> u16 {
        if self == Self::Forwarded { FORWARD_PORT } else { MAIN_PORT }
    }
}

/// The whole configuration, with the moving route leading to `colour`.
pub fn manifests(gateway: Ipv4Addr, near: Ipv4Addr, colour: Site) -> String {
    // After a loss in its handshake, a QUIC client can take a round trip for a second, and wait several before it sends again.
    let quic_idle = if gateway.is_loopback() { "5s" } else { "20s" };
    let mut text = String::new();
    for (name, port, timeout) in [("default", MAIN_PORT, 30), ("impatient", IMPATIENT_PORT, 1)] {
        let spec = format!(
            "listen: ['{gateway}:{port}'], helloTimeout: {timeout}s, quic: true, quicIdleTimeout: {quic_idle}"
        );
        text += &manifest("PublicIngress", name, &spec);
    }
    let at = |site: Site| format!("'{near}:{}'", site.port());
    for (route, backend, endpoints) in [
        (Route::Fixed, Site::Fixed.name(), at(Site::Fixed)),
        (Route::Moving, colour.name(), at(colour)),
        (Route::Resolved, Site::Resolved.name(), format!("'{RESOLVED_ENDPOINT}:{}'", Site::Resolved.port())),
        (Route::Pair, "pair".to_owned(), format!("{}, {}", at(Site::Survivor), at(Site::Mortal))),
        (Route::Mortal, Site::Mortal.name(), at(Site::Mortal)),
    ] {
        let spec = format!("endpoints: [{endpoints}], connectTimeout: 30s, quic: true");
        text += &manifest("DeploymentConfig", &backend, &spec);
        text += &tls_route(&route.host().replace('.', "-"), &route.host(), &backend);
    }

    let spec = format!("endpoints: ['$sni:{}'], reach: [{near}/32], connectTimeout: 30s", Site::Named.port());
    text += &manifest("DeploymentConfig", "named", &spec);
    text += &tls_route("named-test", &Route::Named.host(), "named");

    let spec = format!("endpoints: [{}], connectTimeout: 30s", at(Site::Forwarded));
    text += &manifest("DeploymentConfig", "forwarded", &spec);
    let spec = format!("listen: ['{gateway}:{FORWARD_PORT}'], forward: {{deploymentConfig: forwarded}}");
    text + &manifest("PublicIngress", "plain", &spec)
}

/// A manifest that spoils any configuration that it is added to.
pub fn dangling_route() -> String {
    tls_route("dangling-test", "dangling.test", "missing")
}
