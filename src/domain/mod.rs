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

pub use observe::DomainSettings as Settings;
pub use registry::Domains;
#[cfg(feature = "kubernetes")]
pub use status::{Condition, Status, TlsStatus};
pub use status::{DomainReport as Report, Phase};
