//! Where certificates, keys and records are kept: the state folder, or Kubernetes Secrets.

mod folder;
mod interface;
mod versioned;

pub use folder::{Claims, StateFolder};
pub use interface::{
    ACCOUNT, CA_CERTIFICATE, CA_KEY, CERTIFICATE, Files, KEY, Note, ORIGIN, REQUEST, Slot, Store,
};
pub use versioned::write_atomically;
