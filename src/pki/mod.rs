//! Certificates: reading them, and the built-in CA. No I/O happens here.

mod authority;
mod certificate;
mod der;
mod identity;
mod key;
mod pem;
mod request;
pub mod tls;

pub use authority::{Authority, AuthorityError, Subject, spiffe_id};
pub use certificate::{Certificate, CertificateError, Fingerprint};
pub use identity::IdentityPattern;
pub use key::holds_key;
pub use request::{RequestError, SigningRequest};
