//! Certificates: reading them, and the built-in CA. No I/O happens here.

mod authority;
mod certificate;
mod pem;
pub mod tls;

pub use authority::{Authority, AuthorityError, IdentityPattern, Subject, spiffe_id};
pub use certificate::{Certificate, CertificateError, Fingerprint, SigningRequest};
pub use pem::holds_key;
