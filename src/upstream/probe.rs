//! Connections that the gateway makes to an endpoint for itself.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::connect::{self, ConnectOptions};
use crate::model::{Address, Hostname, ProxyVersion};
use crate::protocol::postgres;
use crate::protocol::proxy::{self, Addresses};

/// Stands for both ends where an endpoint has no IP address. As a server's name, it makes a hello without SNI.
pub const LOOPBACK: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 443);

/// Connects, and sends the PROXY header that the backend expects.
///
/// Tokio's `TcpStream` only reads, writes and shuts down, so it serves for a stream socket of any family.
pub async fn connect(
    address: &Address,
    proxy: Option<ProxyVersion>,
    name: Option<&Hostname>,
) -> io::Result<TcpStream> {
    let mut stream =
        TcpStream::from_std(connect::start(address, ConnectOptions::default(), |_, _| ())?.into())?;
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(()), Err)?;
    if let Some(version) = proxy {
        // Real addresses are understood by every reader; some refuse `UNKNOWN` and `LOCAL`.
        let addresses = match address.as_ip() {
            Some(server) => Addresses { client: stream.local_addr()?, server },
            None => Addresses { client: LOOPBACK, server: LOOPBACK },
        };
        stream.write_all(&proxy::header(version, Some(addresses), name)).await?;
    }
    Ok(stream)
}

/// Whether a connect's error shows that the endpoint accepted the connection, and then reset it.
pub fn was_accepted(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}

/// PostgreSQL's preamble, after which the hello may follow.
pub async fn ask_for_tls(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(&postgres::SSL_REQUEST).await?;
    let mut answer = [0];
    stream.read_exact(&mut answer).await?;
    if answer == postgres::YES { Ok(()) } else { Err(postgres::declined()) }
}

/// Without a name, the hello has no SNI.
pub async fn handshake(
    stream: TcpStream,
    name: Option<&Hostname>,
    config: Arc<rustls::ClientConfig>,
) -> io::Result<TlsStream<TcpStream>> {
    let name = match name {
        Some(name) => ServerName::try_from(name.to_string()).map_err(io::Error::other)?,
        None => LOOPBACK.ip().into(),
    };
    TlsConnector::from(config).connect(name, stream).await
}
