//! The requests with which a PostgreSQL client asks for encryption, or cancels a query.

use std::ops::RangeInclusive;

use super::hello::HelloError;

pub const REQUEST_LEN: usize = 8;
pub const SSL_REQUEST: [u8; REQUEST_LEN] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const GSSENC_REQUEST: [u8; REQUEST_LEN] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
const CANCEL_CODE: [u8; 4] = [0x04, 0xd2, 0x16, 0x2e];
/// After its length and its code, a cancel request has a process id and a secret of 4 to 256 bytes.
const CANCEL_LENS: RangeInclusive<usize> = 16..=268;
/// All that a client offers if it begins with TLS.
pub const ALPN: &[u8] = b"postgresql";
pub const YES: &[u8] = b"S";
pub const NO: &[u8] = b"N";

pub enum EncryptionRequest {
    Ssl,
    Gss,
}

/// A request starts with its length, whose first byte is never that of a TLS record.
pub fn starts_request(bytes: &[u8]) -> bool {
    bytes.first() == Some(&0)
}

/// `None` asks for more.
pub fn read(bytes: &[u8]) -> Result<Option<EncryptionRequest>, HelloError> {
    match bytes.first_chunk() {
        Some(&SSL_REQUEST) => Ok(Some(EncryptionRequest::Ssl)),
        Some(&GSSENC_REQUEST) => Ok(Some(EncryptionRequest::Gss)),
        None if SSL_REQUEST.starts_with(bytes) => Ok(None),
        _ => Err(HelloError::PlainPostgres),
    }
}

/// How long the cancel request is that these bytes begin, or may yet turn out to. `None` if they are something else.
pub fn cancel_len(bytes: &[u8]) -> Option<usize> {
    let Some((len, rest)) = bytes.split_first_chunk() else {
        return matches!(bytes, [0] | [0, 0] | [0, 0, 0 | 1]).then_some(*CANCEL_LENS.start());
    };
    let has_code = rest.iter().zip(CANCEL_CODE).all(|(byte, wanted)| *byte == wanted);
    Some(u32::from_be_bytes(*len) as usize).filter(|len| has_code && CANCEL_LENS.contains(len))
}

/// Whether the bytes begin with a startup message of protocol 3, or with a request for encryption.
pub fn is_first_message(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0, _, _, 0, 3, 0, ..])
        || bytes.starts_with(&SSL_REQUEST)
        || bytes.starts_with(&GSSENC_REQUEST)
}

/// An ErrorResponse, which `psql` shows to its user.
pub fn tls_required() -> Vec<u8> {
    let fields =
        b"SFATAL\0VFATAL\0C28000\0Mthis gateway routes by TLS server name; connect with sslmode=require\0\0";
    [b"E", &(4 + fields.len() as u32).to_be_bytes()[..], fields].concat()
}

/// For a backend that answers an SSLRequest with anything but [`YES`].
pub fn declined() -> std::io::Error {
    std::io::Error::other("it declined PostgreSQL's SSLRequest; is `ssl` on there?")
}
