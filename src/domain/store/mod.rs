//! Where certificates, keys and records are kept: the state folder, or Kubernetes Secrets.

mod access;
mod folder;
mod interface;
mod record;
mod versioned;

pub use folder::StateFolder;
pub use interface::{
    ACCOUNT, ACCOUNT_BINDING, Annotation, CA_CERTIFICATE, CA_KEY, CERTIFICATE, Files, KEY, ORIGIN, REQUEST,
    Store, StoreKey, in_background,
};
pub use record::{ClaimRecord as Record, Recorded, StoredRecord};
pub use versioned::write_atomically;
