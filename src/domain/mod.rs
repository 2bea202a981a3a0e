//! Domains: each host's certificate, and the proof that its workload serves that.
//!
//! Each Domain has a [`controller`] of its own, off the workers. It looks, asks [`reconcile`] what follows, and does it.

mod clock;
mod controller;
mod delivery;
pub mod issuer;
mod observe;
mod probe;
mod reconcile;
mod registry;
mod settings;
mod status;
pub mod store;

pub use registry::Domains;
pub use settings::DomainSettings as Settings;
#[cfg(feature = "kubernetes")]
pub use status::{Condition, Status, TlsStatus};
pub use status::{DomainReport as Report, Phase};
