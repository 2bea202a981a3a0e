//! Domains: each host's certificate, and the proof that its workload serves that.
//!
//! Each Domain has a [`controller`] of its own, off the workers. It looks, asks [`reconcile`] what follows, and does it.

mod controller;
pub mod issuer;
mod jobs;
mod observe;
mod probe;
mod reconcile;
mod registry;
mod status;
pub mod store;

pub use observe::DomainSettings;
pub use registry::Domains;
pub use status::{DomainReport, Phase};
#[cfg(feature = "kubernetes")]
pub use status::{Status, StatusCondition, TlsStatus};
