//! Gets a new certificate from the built-in CA or by ACME, and stores it.

mod acme;
mod acme_client;
mod acme_error;
mod acme_order;
mod acme_settings;
pub mod builtin;
mod job;
mod records;
mod renewal_info;

pub use self::acme::Acme;
pub use self::acme_settings::{AcmeSettings, Binding, Proxy};
pub use self::job::{IssueError, IssueJob, Issuer};
#[cfg(feature = "kubernetes")]
pub use self::records::is_forgotten;
pub use self::records::{CertificateOrigin, LastTry, Orders};
pub use self::renewal_info::identifier;
