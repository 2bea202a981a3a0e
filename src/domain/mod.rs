//! Domains: each host's mapping, its certificate, and the proof that its workload serves that.
//!
//! [`mapping`] settles who has which host before a table is compiled. Then a [`keeper`] for each
//! Domain, off the workers, looks, asks [`reconcile`] what follows, and does it.

mod controller;
mod delivery;
pub mod issuer;
pub mod mapping;
mod observe;
mod probe;
mod reconcile;
mod registry;
mod settlement;
mod status;
pub mod store;

use std::path::PathBuf;

pub use registry::Domains;
pub use settlement::settle;
#[cfg(feature = "kubernetes")]
pub use status::{Condition, Status, TlsStatus};
pub use status::{Phase, Report};

use crate::model::hostname::Hostname;

/// What the command line says about Domains.
#[derive(Clone, Default)]
pub struct Settings {
    /// What `platform` hosts are one label under.
    pub platform_domain: Option<Hostname>,
    pub platform_cert: Option<PathBuf>,
    pub builtin_ca: bool,
    pub acme: Option<issuer::AcmeSettings>,
    pub trust_domain: String,
    pub on_certificate: Option<PathBuf>,
}
