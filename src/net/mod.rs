//! What the relay, the sidecar and the small HTTP servers share.

mod accept;
pub mod bind;
pub mod idle;
pub mod tls;

pub use self::accept::{Acceptor, Evictable};
pub use self::bind::BindError;
