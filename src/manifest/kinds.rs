//! The kinds of manifest that snigate reads.

use super::metadata::ENVELOPE;
use super::shape::Unused;
use super::table::{Entry, Key, Table, Unknown};
use super::{deployment, domain, ingress, tls_route, yaml};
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
    ..Table::new("manifest", Unknown::Free).including(&[&ENVELOPE])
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

/// The kind of ours that an unknown one looks like a slip for.
pub fn misspelt(kind: &str) -> Option<&'static str> {
    near_miss(kind, KINDS.iter().map(|kind| kind.name)).filter(|_| !LOOKALIKE_KINDS.contains(&kind))
}

/// Whether a file that may be too broken to read seems to declare an ingress.
pub fn mentions_ingress(bytes: &[u8]) -> bool {
    // Without its zeros, a file that mixes encodings still shows its ASCII keywords.
    let ascii: String = bytes.iter().filter(|byte| **byte != 0).map(|&byte| char::from(byte)).collect();
    names_ingress_kind(&ascii, char::is_ascii_alphanumeric)
        || names_ingress_kind(&yaml::encoding(bytes).decode(bytes).0, |c| c.is_alphanumeric())
}

fn names_ingress_kind(text: &str, is_letter: fn(&char) -> bool) -> bool {
    let kinds = ["PublicIngress", "PrivateIngress"];
    text.lines().filter_map(|line| line.split('#').next()).any(|line| {
        let words: Vec<_> = line
            .split(|c: char| !is_letter(&c) && c != '-' && c != '_')
            .filter(|word| !word.is_empty())
            .collect();
        words
            .windows(2)
            .any(|pair| near_miss(pair[0], ["kind"]).is_some() && near_miss(pair[1], kinds).is_some())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_file_shows_its_ingress_in_any_spelling_and_encoding() {
        for text in ["kind: PrivateIngress\n[", "ｋｉｎｄ： ＰｒｉｖａｔｅＩｎｇｒｅｓｓ\n["]
        {
            let utf_16: Vec<u8> =
                format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert!(mentions_ingress(text.as_bytes()) && mentions_ingress(&utf_16), "{text}");
        }
        assert!(!mentions_ingress(b"kind: TlsRoute # kind: PrivateIngress"));
    }
}
