//! The built-in CA in the store. It is made once, and never replaced.

use jiff::Timestamp;

use crate::domain::store::{CA_CERTIFICATE, CA_KEY, Files, Slot, Store};
use crate::pki::Authority;

/// `None` if there is none yet.
pub fn open(store: &dyn Store) -> Result<Option<Authority>, String> {
    let files = store.read(&Slot::Authority).map_err(|error| error.to_string())?;
    let opened = match (files.get(CA_CERTIFICATE), files.get(CA_KEY)) {
        (None, None) => return Ok(None),
        (Some(certificate), Some(key)) => Authority::from_pem(certificate, key),
        (Some(_), None) => Err(format!("{CA_KEY} is missing")),
        (None, Some(_)) => Err(format!("{CA_CERTIFICATE} is missing")),
    };
    let place = store.place(&Slot::Authority);
    opened.map(Some).map_err(|why| format!("the CA in {place} is damaged: {why}; restore it, or remove it whole for a new one that no client trusts yet"))
}

pub fn open_or_create(store: &dyn Store) -> Result<Authority, String> {
    if let Some(authority) = open(store)? {
        return Ok(authority);
    }
    let (certificate, key) = Authority::generate(Timestamp::now()).map_err(|error| error.to_string())?;
    let written = store.write(
        &Slot::Authority,
        Files::from([(CA_CERTIFICATE.to_owned(), certificate.into()), (CA_KEY.to_owned(), key.into())]),
    );
    if written.is_ok() {
        tracing::warn!(
            place = store.place(&Slot::Authority),
            "made a new CA; clients must trust its {CA_CERTIFICATE}"
        );
    }
    // If another was first, theirs counts.
    open(store)?.ok_or_else(|| {
        format!("can't store a new CA: {}", written.err().map(|error| error.to_string()).unwrap_or_default())
    })
}
