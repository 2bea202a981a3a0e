//! Manifests: from the bytes of files to the [model](crate::model), with every error on the way.
//!
//! Each file is read by itself ([`ManifestFile`]); [`link`] then resolves what they say of each other.

pub mod deployment;
pub mod diagnostic;
pub mod domain;
pub mod field;
mod file;
pub mod ingress;
mod kinds;
pub mod limits;
mod link;
mod lint;
pub mod metadata;
pub mod tls_route;
pub mod yaml;

pub use file::ManifestFile;
pub use kinds::mentions_ingress;
pub use limits::{Excess, MAX_FILE_BYTES, Room};
pub use link::link;
pub use lint::lint;
pub use metadata::ScopeFilter;
#[cfg(feature = "kubernetes")]
pub use yaml::to_yaml;

use crate::model::address::ListenAddr;

/// A JSON Schema of the manifests, for editors.
pub const SCHEMA: &str = include_str!("schema.json");

/// What the command line says about reading manifests.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For ingresses that name no address.
    pub listen: Vec<ListenAddr>,
    pub scope: Vec<ScopeFilter>,
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_schema_lists_the_fields_that_are_read() {
        let schema: serde_json::Value = serde_json::from_str(SCHEMA).unwrap();
        for (definition, fields) in [
            ("tlsRoute", tls_route::SPEC_FIELDS),
            ("match", tls_route::MATCH_FIELDS),
            ("destination", tls_route::DESTINATION_FIELDS),
            ("deploymentConfig", deployment::FIELDS),
            ("healthCheck", deployment::HEALTH_CHECK_FIELDS),
            ("ingress", ingress::FIELDS),
            ("domain", domain::DOMAIN_FIELDS),
            ("route", domain::ROUTE_FIELDS),
        ] {
            let listed = schema["definitions"][definition]["properties"].as_object().unwrap().keys();
            assert_eq!(listed.map(String::as_str).collect::<BTreeSet<_>>(), fields.iter().copied().collect());
        }
    }
}
