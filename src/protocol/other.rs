//! Tells which protocol a client speaks, once its first bytes have turned out not to be a TLS handshake.

use super::hello::HelloError;
use super::{postgres, proxy};

/// A protocol other than TLS, on a port for TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtherProtocol {
    /// The client waits for the server to speak first. Only a timer can tell.
    Silent,
    /// A PostgreSQL client that didn't ask for TLS, on an ingress that takes PostgreSQL.
    PlainPostgres,
    /// The first `len` bytes are a PostgreSQL cancel request.
    PostgresCancel {
        len: usize,
    },
    Unknown,
}

impl OtherProtocol {
    /// `None` asks for more bytes. `takes_postgres` says whether the ingress does.
    pub(super) fn detect(bytes: &[u8], takes_postgres: bool) -> Result<Option<Self>, HelloError> {
        let (Some(is_tls), Some(is_header)) = (looks_like_tls(bytes), proxy::is_header(bytes)) else {
            return Ok(None);
        };
        // TLS that is broken or unusual is no other protocol, since a lenient server might still find a hello in it.
        // Nor is a PROXY header, by which a client could claim any address.
        if is_tls || is_header {
            return Err(HelloError::NotTls);
        }
        Ok(match postgres::cancel_len(bytes) {
            Some(len) => (bytes.len() >= len).then_some(Self::PostgresCancel { len }),
            None if takes_postgres && postgres::starts_request(bytes) => Some(Self::PlainPostgres),
            None => Some(Self::Unknown),
        })
    }
}

/// `None` while the bytes are too few to tell. One byte is never enough, as some protocols begin with random ones.
fn looks_like_tls(bytes: &[u8]) -> Option<bool> {
    match bytes {
        // A kind of record, and the major version of every TLS.
        [20..=24, 3, ..] => Some(true),
        // A ClientHello in a record of any version, which may hold only its first byte.
        [22, _, _, _, _, 1, 0, ..] | [22, _, _, 0, 1, 1, ..] => Some(true),
        // The hello of SSL 2.
        [0x80..=0xff, _, 1, 0 | 3, ..] => Some(true),
        [20..=24] | [22, _, _, _, _, 1] => None,
        [22, ..] if bytes.len() < 6 => None,
        [0x80..=0xff] | [0x80..=0xff, _] | [0x80..=0xff, _, 1] => None,
        _ => Some(false),
    }
}
