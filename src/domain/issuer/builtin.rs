//! The built-in CA in the store. It is made once, and never replaced.

use std::io;

use jiff::Timestamp;

use crate::domain::store::{CA_CERTIFICATE, CA_KEY, Files, Store, StoreKey};
use crate::pki::{Authority, Certificate};

#[derive(Debug, thiserror::Error)]
pub enum CaError {
    #[error(transparent)]
    Read(io::Error),
    #[error(
        "the CA in {place} is damaged: {damage}; restore it, or remove it whole for a new one that no client trusts yet"
    )]
    Damaged { place: String, damage: String },
    #[error(
        "the CA in {place} is not valid before {not_before}, so clients refuse all that it signs; set this machine's clock, or if the CA was made while the date was ahead, remove it whole for a new one that no client trusts yet"
    )]
    NotYetValid { place: String, not_before: Timestamp },
    #[error(transparent)]
    Generate(rcgen::Error),
    #[error("can't store a new CA: {0}")]
    Store(io::Error),
}

/// `None` if the store has no CA yet.
pub fn open(store: &dyn Store) -> Result<Option<Authority>, CaError> {
    let files = store.read(&StoreKey::Authority).map_err(CaError::Read)?;
    let opened = match (files.get(CA_CERTIFICATE), files.get(CA_KEY)) {
        (None, None) => return Ok(None),
        (Some(certificate), Some(key)) => {
            Authority::from_pem(certificate, key).map_err(|why| why.to_string())
        }
        (Some(_), None) => Err(format!("{CA_KEY} is missing")),
        (None, Some(_)) => Err(format!("{CA_CERTIFICATE} is missing")),
    };
    opened.map(Some).map_err(|damage| CaError::Damaged { place: store.place(&StoreKey::Authority), damage })
}

pub fn check_start(authority: &Certificate, store: &dyn Store) -> Result<(), CaError> {
    let not_before = authority.not_before;
    if not_before > Timestamp::now() {
        return Err(CaError::NotYetValid { place: store.place(&StoreKey::Authority), not_before });
    }
    Ok(())
}

pub fn open_or_create(store: &dyn Store) -> Result<Authority, CaError> {
    if let Some(authority) = open(store)? {
        check_start(&authority.certificate, store)?;
        return Ok(authority);
    }
    let written = create(store);
    if written.is_ok() {
        let place = store.place(&StoreKey::Authority);
        tracing::warn!(place, "made a new CA; clients must trust its {CA_CERTIFICATE}");
    }
    // If another process stored a CA first, that one is used.
    open(store)?
        .ok_or_else(|| written.err().unwrap_or_else(|| CaError::Store(io::ErrorKind::NotFound.into())))
}

/// Fails if the store has a CA already.
pub fn create(store: &dyn Store) -> Result<(), CaError> {
    let (certificate, key) = Authority::generate(Timestamp::now()).map_err(CaError::Generate)?;
    let files =
        Files::from([(CA_CERTIFICATE.to_owned(), certificate.into()), (CA_KEY.to_owned(), key.into())]);
    store.write(&StoreKey::Authority, files).map_err(CaError::Store)
}
