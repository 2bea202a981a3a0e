//! The kinds of manifest that snigate reads.

use super::metadata::ENVELOPE;
use super::shape::Unused;
use super::table::{Entry, Key, Table};
use super::{deployment, domain, ingress, tls_route};
use crate::model::Kind;
use crate::model::text::near_miss;

pub const LOWOPS: &str = "lowops.manifests.v1";
pub const NETWORKS: &str = "networks.blanketops.dev/v1alpha1";

/// Real kinds that lie within two letters of one of ours.
const LOOKALIKE_KINDS: [&str; 4] = ["TcpRoute", "TCPRoute", "Role", "Router"];

pub static KINDS: [KindInfo; 6] = [
    KindInfo::new(Kind::TlsRoute, "TlsRoute", "a TlsRoute", LOWOPS, &tls_route::MANIFEST),
    KindInfo::new(
        Kind::DeploymentConfig,
        "DeploymentConfig",
        "a DeploymentConfig",
        LOWOPS,
        &deployment::MANIFEST,
    ),
    KindInfo::new(Kind::PublicIngress, "PublicIngress", "an ingress", LOWOPS, &ingress::MANIFEST),
    KindInfo::new(Kind::PrivateIngress, "PrivateIngress", "an ingress", LOWOPS, &ingress::MANIFEST),
    KindInfo::new(Kind::Route, "Route", "a Route", NETWORKS, &domain::ROUTE_MANIFEST),
    KindInfo::new(Kind::Domain, "Domain", "a Domain", NETWORKS, &domain::DOMAIN_MANIFEST),
];

/// The keys that every kind has, for judging a manifest that names no kind.
pub static ANY_MANIFEST: Table = Table {
    entries: &[Entry { key: Key::new("spec"), doc: "", shape: &Unused }],
    ..Table::new("manifest").open().including(&[&ENVELOPE])
};

pub struct KindInfo {
    pub kind: Kind,
    pub name: &'static str,
    /// What a hint calls it.
    pub noun: &'static str,
    pub api_version: &'static str,
    /// The fields at the top of its manifests.
    pub table: &'static Table,
}

impl KindInfo {
    const fn new(
        kind: Kind,
        name: &'static str,
        noun: &'static str,
        api_version: &'static str,
        table: &'static Table,
    ) -> Self {
        Self { kind, name, noun, api_version, table }
    }

    /// Whether its `metadata` may name the ingress that serves it.
    pub fn has_parent(&self) -> bool {
        matches!(self.kind, Kind::TlsRoute | Kind::Route | Kind::Domain)
    }
}

/// The kind of ours that `name` is, or looks like a slip for.
pub fn meant(name: &str) -> Option<&'static KindInfo> {
    let exact = KINDS.iter().find(|kind| kind.name == name);
    exact.or_else(|| {
        let meant = near_miss(name, KINDS.iter().map(|kind| kind.name))
            .filter(|_| !LOOKALIKE_KINDS.contains(&name))?;
        KINDS.iter().find(|kind| kind.name == meant)
    })
}
