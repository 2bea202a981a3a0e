//! PROXY protocol headers, which carry a client's address past a proxy.

use std::net::{IpAddr, SocketAddr};

use proxy_header::{Error, ParseConfig, ProxiedAddress, ProxyHeader, SslInfo, Tlv};

use super::hello::HelloError;
use crate::model::{Hostname, ProxyVersion, unmapped};

const V1_START: &[u8] = b"PROXY ";
const V1_MAX_LEN: usize = 107;
const V2_START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// The version and the command.
const V2_LOCAL: u8 = 0x20;
/// The longest SPIFFE id that its specification has everyone accept. It keeps a header within its 64 KiB.
const MAX_IDENTITY_LEN: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub client: SocketAddr,
    /// What the client connected to.
    pub server: SocketAddr,
}

/// What a proxy that has ended TLS knows of the handshake.
pub struct Session<'a> {
    pub name: Option<&'a str>,
    pub alpn: Option<&'a [u8]>,
    /// As OpenSSL names it, such as `TLSv1.3`.
    pub version: &'a str,
    /// Who the client has proven to be, if it was asked.
    pub identity: Option<&'a str>,
}

#[derive(Debug, thiserror::Error)]
#[error("the client's identity is over {MAX_IDENTITY_LEN} bytes, too long for a PROXY header")]
pub struct IdentityTooLong;

/// Whether the bytes begin with the signature of either version. `None` while they are only a part of one.
pub fn is_header(bytes: &[u8]) -> Option<bool> {
    let starts = [V1_START, V2_START];
    if starts.iter().any(|start| bytes.starts_with(start)) {
        return Some(true);
    }
    starts.iter().all(|start| !start.starts_with(bytes)).then_some(false)
}

/// The addresses in a header, if it has any, and its length. `None` asks for more.
pub fn read(bytes: &[u8]) -> Result<Option<(Option<Addresses>, usize)>, HelloError> {
    let broken = HelloError::BadProxyHeader("the PROXY header is malformed");
    let may_start = |start: &[u8]| bytes.iter().zip(start).all(|(a, b)| a == b);
    if !may_start(V1_START) && !may_start(V2_START) {
        return Err(HelloError::BadProxyHeader("this peer must send a PROXY header first"));
    }
    // The parser would want the addresses of the family that a LOCAL header names, which is to be ignored.
    if let Some([V2_LOCAL, rest @ ..]) = bytes.strip_prefix(V2_START) {
        let [_family, high, low, body @ ..] = rest else { return Ok(None) };
        let after = body.get(usize::from(u16::from_be_bytes([*high, *low]))..);
        return Ok(after.map(|after| (None, bytes.len() - after.len())));
    }
    if may_start(V1_START) {
        return match bytes.iter().take(V1_MAX_LEN).position(|&byte| byte == b'\n') {
            Some(end) => read_line(&bytes[..end]).map(|addresses| Some((addresses, end + 1))).ok_or(broken),
            None if bytes.len() < V1_MAX_LEN => Ok(None),
            None => Err(broken),
        };
    }
    match ProxyHeader::parse(bytes, ParseConfig { include_tlvs: false, ..ParseConfig::default() }) {
        Ok((header, len)) => {
            let addresses = header.proxied_address().map(|addresses| Addresses {
                client: unmapped(addresses.source),
                server: unmapped(addresses.destination),
            });
            Ok(Some((addresses, len)))
        }
        Err(Error::BufferTooShort) => Ok(None),
        Err(_) => Err(broken),
    }
}

/// Reads a header of version 1, up to its line feed. `None` if it is malformed.
///
/// The crate's parser wants two addresses of one family. But nginx names the family of the client, whom another proxy may
/// have passed to it, and gives its own address as it is.
fn read_line(line: &[u8]) -> Option<Option<Addresses>> {
    let line = line.strip_prefix(V1_START)?.strip_suffix(b"\r")?;
    if line.starts_with(b"UNKNOWN") {
        return Some(None);
    }
    let words: Vec<&str> = str::from_utf8(line).ok()?.split(' ').collect();
    let [family @ ("TCP4" | "TCP6"), client, server, client_port, server_port] = words[..] else {
        return None;
    };
    let client = SocketAddr::new(client.parse().ok()?, client_port.parse().ok()?);
    let server = SocketAddr::new(server.parse().ok()?, server_port.parse().ok()?);
    let has_family = [client, server].iter().any(|addr| addr.is_ipv4() == (family == "TCP4"));
    has_family.then(|| Some(Addresses { client: unmapped(client), server: unmapped(server) }))
}

/// Without addresses, the header says that the connection is the gateway's own.
pub fn header(version: ProxyVersion, addresses: Option<Addresses>, name: Option<&Hostname>) -> Vec<u8> {
    let mut header = addresses.map_or_else(ProxyHeader::with_local, with_addresses);
    let mut bytes = Vec::new();
    // Encoding fails only for mixed families, TLVs in v1, or 64 KiB of them.
    let _ = match version {
        ProxyVersion::V1 => header.encode_v1(&mut bytes),
        ProxyVersion::V2 => {
            if let Some(name) = name {
                header.append_tlv(Tlv::Authority(name.as_str().into()));
            }
            header.encode_v2(&mut bytes)
        }
    };
    bytes
}

/// A v2 header for a connection whose TLS has ended here. The identity goes where a common name would.
pub fn session_header(addresses: Addresses, session: &Session<'_>) -> Result<Vec<u8>, IdentityTooLong> {
    let verified = session.identity.is_some();
    // Only a certificate that was shown and verified gives a result of zero.
    let mut ssl = SslInfo::new(true, verified, verified, u32::from(!verified));
    ssl.append_tlv(Tlv::SslVersion(session.version.into()));
    if let Some(identity) = session.identity {
        if identity.len() > MAX_IDENTITY_LEN {
            return Err(IdentityTooLong);
        }
        ssl.append_tlv(Tlv::SslCn(identity.into()));
    }
    let mut header = with_addresses(addresses);
    if let Some(alpn) = session.alpn {
        header.append_tlv(Tlv::Alpn(alpn.into()));
    }
    if let Some(name) = session.name {
        header.append_tlv(Tlv::Authority(name.into()));
    }
    header.append_tlv(Tlv::Ssl(ssl));
    let mut bytes = Vec::new();
    // TLS holds a name and an ALPN id to 255 bytes each, so this can't fail.
    let _ = header.encode_v2(&mut bytes);
    Ok(bytes)
}

fn with_addresses(Addresses { client, server }: Addresses) -> ProxyHeader<'static> {
    ProxyHeader::with_address(if client.is_ipv4() == server.is_ipv4() {
        ProxiedAddress::stream(client, server)
    } else {
        // A header has one family, and only IPv6 can hold both.
        ProxiedAddress::stream(as_ipv6(client), as_ipv6(server))
    })
}

fn as_ipv6(addr: SocketAddr) -> SocketAddr {
    match addr.ip() {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped(), addr.port()).into(),
        IpAddr::V6(_) => addr,
    }
}
