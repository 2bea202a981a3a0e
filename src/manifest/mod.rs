//! Manifests: from the bytes of files to the [model](crate::model), with every error on the way.
//!
//! Each file is read by itself ([`ManifestFile`]); the controller then resolves what they say of each other.

pub mod action;
mod compressed;
pub mod deployment;
pub mod diagnostic;
pub mod domain;
pub mod field;
mod file;
mod guards;
mod host_map;
pub mod ingress;
mod kinds;
pub mod limits;
pub mod metadata;
pub mod non_tls;
#[cfg(feature = "kubernetes")]
pub mod policy;
pub mod probe;
mod route_flag;
mod shape;
pub mod table;
pub mod tls_route;
mod unknown;
pub mod yaml;

pub use compressed::Compressed;
pub use file::{ManifestFile, Options};
pub use kinds::json_schema;
pub use metadata::ScopeFilter;
pub use route_flag::RouteFlag;
pub use yaml::mentions_ingress;
#[cfg(feature = "kubernetes")]
pub use yaml::to_yaml;
