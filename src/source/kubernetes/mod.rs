//! Kubernetes, as one more source of configuration and one more store for Domains.
//!
//! Every replica watches, [lowers](lower) and serves by itself. The one that holds the [`lease`]
//! also writes [`status`] and Secrets.

mod cache;
mod cluster;
mod crds;
mod lease;
mod lower;
mod names;
mod object;
mod objects;
mod policy_demand;
mod secrets;
mod source;
mod status;
mod webhook;

pub use crds::{definitions, policy_definitions};
pub use lower::Verdicts;
pub use source::Kubernetes;
