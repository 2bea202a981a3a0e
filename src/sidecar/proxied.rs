//! The PROXY protocol on both sides of the sidecar.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustls::{ProtocolVersion, ServerConnection};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::model::Networks;
use crate::model::address::unmapped;
use crate::pki::Certificate;
use crate::protocol::proxy::{self, Addresses, IdentityTooLong, Session};

/// Enough for a usual header in one look.
const PEEK_SIZE: usize = 512;

#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error(transparent)]
    Gone(#[from] io::Error),
    #[error(
        "this peer sent a PROXY header; if it is your gateway, add `--accept-proxy-protocol {0}`, or take `proxyProtocol` off the DeploymentConfig"
    )]
    Unexpected(IpAddr),
    #[error(
        "this peer is in `--accept-proxy-protocol`, and sent no PROXY header; set `proxyProtocol` on the DeploymentConfig, or take the peer out of that flag"
    )]
    Missing,
    #[error("the PROXY header is malformed")]
    Malformed,
}

/// Who the client is, and what it connected to. This takes a proxy's header off the stream, and not a byte more.
pub async fn addresses(
    stream: &mut TcpStream,
    peer: SocketAddr,
    proxies: &Networks,
) -> Result<Addresses, HeaderError> {
    let own = Addresses { client: peer, server: unmapped(stream.local_addr()?) };
    let mut received = Vec::new();
    loop {
        let taken = received.len();
        received.resize(taken + PEEK_SIZE, 0);
        match stream.peek(&mut received[taken..]).await? {
            0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            len => received.truncate(taken + len),
        }
        if !proxies.contains(peer.ip()) {
            return if proxy::is_header(&received) == Some(true) {
                Err(HeaderError::Unexpected(peer.ip()))
            } else {
                Ok(own)
            };
        }
        let header = match proxy::read(&received) {
            Ok(header) => header,
            Err(_) if proxy::is_header(&received) == Some(true) => return Err(HeaderError::Malformed),
            Err(_) => return Err(HeaderError::Missing),
        };
        let end = header.map_or(received.len(), |(_, len)| len);
        stream.read_exact(received.get_mut(taken..end).ok_or(HeaderError::Malformed)?).await?;
        if let Some((addresses, _)) = header {
            return Ok(addresses.unwrap_or(own));
        }
    }
}

/// What the workload is told of a client that has finished its handshake.
pub fn header(addresses: Addresses, tls: &ServerConnection) -> Result<Vec<u8>, IdentityTooLong> {
    // An admitted certificate has one URI. That is what `--allow` has judged, and not its common name.
    let leaf = tls.peer_certificates().and_then(|chain| Certificate::from_der(chain.first()?).ok());
    let is_tls13 = tls.protocol_version() == Some(ProtocolVersion::TLSv1_3);
    let session = Session {
        name: tls.server_name(),
        alpn: tls.alpn_protocol(),
        version: if is_tls13 { "TLSv1.3" } else { "TLSv1.2" },
        identity: leaf.as_ref().and_then(|leaf| leaf.uris.first()).map(String::as_str),
    };
    proxy::session_header(addresses, &session)
}
