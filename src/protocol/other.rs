//! Tells which protocol a client speaks, once its first bytes have turned out not to be a TLS handshake.

use super::hello::HelloError;
use super::{postgres, proxy};
use crate::model::{KnownProtocol, Signature};

/// The longest method that IANA has registered has 17 letters.
const MAX_METHOD: usize = 20;
/// What most servers take. A line that is still like a request's by then counts as one.
const MAX_REQUEST_LINE: usize = 8 * 1024;
const HTTP_VERSIONS: [&[u8]; 3] = [b" HTTP/1.1", b" HTTP/1.0", b" HTTP/2.0"];
/// The first byte of OpenVPN's first packet: a client's hard reset of version 2, or of version 3 for `tls-crypt-v2`.
const OPENVPN_RESETS: [u8; 2] = [7 << 3, 10 << 3];
/// From a bare reset to one that carries a wrapped key of the largest size.
const OPENVPN_LENS: std::ops::RangeInclusive<u16> = 14..=1279;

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
    /// Whether a client that opens with these bytes never counts as one of another protocol.
    pub fn is_ruled_out(bytes: &[u8]) -> bool {
        Self::detect(bytes, false).is_err()
    }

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

/// Whether a client's first bytes have the signature. `None` while they are too few to tell.
pub fn opens_with(signature: &Signature, bytes: &[u8]) -> Option<bool> {
    match signature {
        Signature::Rest => Some(true),
        Signature::Protocol(KnownProtocol::Http) => is_http(bytes),
        Signature::Protocol(KnownProtocol::OpenVpn) => is_openvpn(bytes),
        Signature::Protocol(KnownProtocol::Socks5) => is_socks5(bytes),
        Signature::Protocol(KnownProtocol::Rdp) => is_rdp(bytes),
        Signature::Protocol(KnownProtocol::Ssh) | Signature::StartsWith(_) => {
            let prefix = signature.prefix()?;
            (bytes.len() >= prefix.len() || !prefix.starts_with(bytes)).then(|| bytes.starts_with(prefix))
        }
    }
}

/// Only the end of the request line tells HTTP from RTSP and SIP.
fn is_http(bytes: &[u8]) -> Option<bool> {
    let is_in_method = |byte: &&u8| byte.is_ascii_uppercase() || **byte == b'-';
    let method = bytes.iter().take(MAX_METHOD).take_while(is_in_method).count();
    if *bytes.get(method)? != b' ' || method < 3 {
        return Some(false);
    }
    match bytes.iter().take(MAX_REQUEST_LINE).position(u8::is_ascii_control) {
        Some(end) => Some(HTTP_VERSIONS.iter().any(|version| bytes[..end].ends_with(version))),
        None => (bytes.len() >= MAX_REQUEST_LINE).then_some(true),
    }
}

/// Over TCP, each packet comes behind its length in two bytes.
fn is_openvpn(bytes: &[u8]) -> Option<bool> {
    match *bytes {
        [high, low, ref rest @ ..] if OPENVPN_LENS.contains(&u16::from_be_bytes([high, low])) => {
            Some(OPENVPN_RESETS.contains(rest.first()?))
        }
        [] | [0..=4] => None,
        _ => Some(false),
    }
}

/// The version, a count, and that many methods of authentication, which are registered or private ones (RFC 1928).
fn is_socks5(bytes: &[u8]) -> Option<bool> {
    match *bytes {
        [5, count @ 1..=255, ref rest @ ..] => {
            let methods = &rest[..rest.len().min(count.into())];
            let are_known = methods.iter().all(|method| matches!(method, 0..=9 | 0x80..=0xfe));
            (!are_known || methods.len() == usize::from(count)).then_some(are_known)
        }
        [] | [5] => None,
        _ => Some(false),
    }
}

/// A TPKT header of version 3 with the length of the whole, and an X.224 connection request with the length of its rest.
fn is_rdp(bytes: &[u8]) -> Option<bool> {
    match *bytes {
        [3, 0, high, low, rest_len, code, ..] => {
            Some(code == 0xe0 && u16::from_be_bytes([high, low]) == u16::from(rest_len) + 5)
        }
        [] | [3] | [3, 0, ..] => None,
        _ => Some(false),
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
