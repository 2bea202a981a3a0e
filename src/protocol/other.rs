//! Tells which protocol a client speaks, once its first bytes have turned out not to be a TLS handshake.

use super::hello::HelloError;
use super::proxy;

/// A protocol other than TLS, on a port for TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtherProtocol {
    /// The client waits for the server to speak first. Only a timer can tell.
    Silent,
    /// A PostgreSQL client that didn't ask for TLS, on an ingress that takes PostgreSQL.
    PlainPostgres,
    Unknown,
}

impl OtherProtocol {
    /// `None` asks for more bytes. TLS that is broken or unusual is an error and no other protocol, since a lenient
    /// server might still find a hello in it. So is a PROXY header, by which a client could claim any address.
    pub(super) fn detect(bytes: &[u8]) -> Result<Option<Self>, HelloError> {
        match bytes {
            // The kinds of record, and the hello of SSL 2.
            [20..=24, ..] | [0x80..=0xff, _, 1, 0 | 3, ..] => Err(HelloError::NotTls),
            [0x80..=0xff] | [0x80..=0xff, _] | [0x80..=0xff, _, 1] => Ok(None),
            _ => match proxy::is_header(bytes) {
                Some(true) => Err(HelloError::NotTls),
                Some(false) => Ok(Some(Self::Unknown)),
                None => Ok(None),
            },
        }
    }

    /// Why the connection is refused where no rule takes this protocol.
    pub fn refusal(self) -> HelloError {
        if self == Self::PlainPostgres { HelloError::PlainPostgres } else { HelloError::NotTls }
    }
}
