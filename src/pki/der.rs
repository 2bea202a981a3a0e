//! Just enough of DER to look into keys and trust settings, which the certificate parser doesn't read.

use x509_parser::asn1_rs::{Any, FromDer, Oid, Tag};

/// The values that follow each other in `bytes`, if all are whole.
pub fn values(mut bytes: &[u8]) -> Option<Vec<Any<'_>>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let (rest, value) = Any::from_der(bytes).ok()?;
        values.push(value);
        bytes = rest;
    }
    Some(values)
}

/// The fields of the sequence that `bytes` begin with, and what comes after it.
pub fn sequence(bytes: &[u8]) -> Option<(Vec<Any<'_>>, &[u8])> {
    let (rest, value) = Any::from_der(bytes).ok().filter(|(_, value)| value.tag() == Tag::Sequence)?;
    Some((values(value.data)?, rest))
}

/// An object identifier, with dots.
pub fn oid(value: &Any<'_>) -> Option<String> {
    (value.tag() == Tag::Oid).then(|| Oid::new(value.data.into()).to_id_string())
}
