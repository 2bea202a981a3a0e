//! Gets a new certificate from the built-in CA or by ACME, and stores it.

mod acme;
mod acme_client;
pub mod builtin;
mod job;
mod records;

pub use self::acme::{Acme, AcmeSettings};
pub use self::job::{IssueError, Issuer, Job};
pub use self::records::{Orders, Origin};
