//! The requests with which a PostgreSQL client asks for encryption.

use super::hello::HelloError;

pub const REQUEST_LEN: usize = 8;
pub const SSL_REQUEST: [u8; REQUEST_LEN] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const GSSENC_REQUEST: [u8; REQUEST_LEN] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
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
