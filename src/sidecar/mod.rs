//! `snigate sidecar`: ends TLS beside a plain-text workload, and admits only the identities that it is told to.

mod credentials;
mod forward;
mod probes;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rustls::{ProtocolVersion, ServerConfig, ServerConnection};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub use self::credentials::Credentials;
use self::probes::{Probes, ProbesError};
use crate::model::{Host, HostPort, Target, duration, parse_network, unmapped};
use crate::net::{Acceptor, Evictable};
use crate::pki::{Certificate, tls};
use crate::protocol::proxy::{self, Addresses, IdentityTooLong, Session};
use crate::sys;
use crate::sys::task::within;
use crate::telemetry::log::throttled;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// For the standard streams, the runtime, the listener, the certificate's files, and a client that waits for room.
const SPARE_DESCRIPTORS: usize = 24;
/// Enough for a usual PROXY header in one look.
const PEEK_SIZE: usize = 512;

#[derive(Default, clap::Args)]
pub struct Sidecar {
    /// The plain-text workload
    #[arg(long, env = "SNIGATE_FORWARD", value_name = "ADDR", value_parser = parse_forward)]
    pub forward: String,

    #[command(flatten)]
    pub credentials: Credentials,

    /// Peers that begin each connection with a PROXY header, such as a gateway with `proxyProtocol` (repeatable)
    #[arg(long, env = "SNIGATE_ACCEPT_PROXY_PROTOCOL", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    pub accept_proxy_protocol: Vec<IpNet>,

    /// Give the workload the client's address and identity in a PROXY v2 header
    #[arg(long, env = "SNIGATE_SEND_PROXY_PROTOCOL", value_parser = clap::builder::BoolishValueParser::new())]
    pub send_proxy_protocol: bool,

    /// How many connections may be open at once [default: what the limit on open files allows]
    #[arg(long, env = "SNIGATE_MAX_CONNECTIONS", value_name = "N")]
    pub max_connections: Option<NonZeroUsize>,

    /// Reset a connection on which no byte has moved for this long; `0s` is never
    #[arg(long, env = "SNIGATE_IDLE_TIMEOUT", value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    pub idle_timeout: Duration,

    #[command(flatten)]
    pub probes: Probes,
}

impl Sidecar {
    /// Does nothing without `--probe-listen`.
    pub fn answer_probes(&self) -> Result<(), ProbesError> {
        let forward_port = self.forward.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        self.probes.start(forward_port.filter(|_| self.send_proxy_protocol))
    }

    /// Accepts until `stop`, and gives the connections still open. Dropping them resets them.
    pub async fn serve(self, listener: TcpListener, stop: impl Future) -> JoinSet<()> {
        let acceptor = Acceptor::new("sidecar", self.connection_limit()).trimming_the_heap();
        let sidecar = Arc::new(self);
        let handle = |(client, peer), evictable| sidecar.clone().handle(client, unmapped(peer), evictable);
        tokio::select! {
            // The certificate is loaded before the first connection is accepted.
            biased;
            never = sidecar.credentials.watch() => match never {},
            open = acceptor.run(|| listener.accept(), stop, handle) => open,
        }
    }

    fn connection_limit(&self) -> usize {
        let files = sys::raise_file_limit();
        let possible = (files.saturating_sub(SPARE_DESCRIPTORS + self.probes.descriptors()) / 2).max(1);
        let wanted = self.max_connections.map_or(possible, NonZeroUsize::get);
        if wanted > possible {
            let why = "the limit on open files allows fewer than `--max-connections`; raise `ulimit -n`";
            tracing::warn!(files, possible, "{why}");
        }
        wanted.min(possible)
    }

    async fn handle(self: Arc<Self>, client: TcpStream, peer: SocketAddr, evictable: Evictable) {
        // Until there is a certificate, connections are closed at once.
        let Some(config) = self.credentials.loaded.load_full() else { return };
        forward::tune(&client);
        let Some((client, addresses)) = self.handshake(client, peer, config).await else { return };
        drop(evictable);
        let header = self.send_proxy_protocol.then(|| proxy_header(addresses, client.get_ref().1));
        let header = match header.transpose() {
            Ok(header) => header.unwrap_or_default(),
            Err(error) => return throttled!(warn, client = %addresses.client, %error, "client refused"),
        };
        match within(CONNECT_DEADLINE, self.connect(header)).await {
            Ok(workload) => forward::relay(client, workload, self.idle_timeout).await,
            Err(error) => throttled!(warn, workload = self.forward, %error, "can't connect"),
        }
    }

    async fn handshake(
        &self,
        mut client: TcpStream,
        peer: SocketAddr,
        config: Arc<ServerConfig>,
    ) -> Option<(TlsStream<TcpStream>, Addresses)> {
        let deadline = Instant::now() + HANDSHAKE_DEADLINE;
        let is_proxy = self.accept_proxy_protocol.iter().any(|proxies| proxies.contains(&peer.ip()));
        let addresses = match timeout_at(deadline, addresses(&mut client, peer, is_proxy)).await.ok()? {
            Ok(addresses) => addresses,
            Err(HeaderError::Gone(_)) => return None,
            Err(error) => {
                throttled!(warn, %peer, %error, "connection refused");
                return None;
            }
        };
        match timeout_at(deadline, TlsAcceptor::from(config).accept(client).into_fallible()).await.ok()? {
            Ok(client) => Some((client, addresses)),
            Err((error, client)) => {
                // Probes, the gateway's among them, send no certificate, or nothing at all.
                let cause = tls::cause(&error);
                if cause.is_some_and(|cause| *cause != rustls::Error::NoCertificatesPresented) {
                    throttled!(info, client = %addresses.client, %error, "handshake refused");
                }
                forward::close_after_alert(client).await;
                None
            }
        }
    }

    async fn connect(&self, header: Vec<u8>) -> io::Result<TcpStream> {
        let mut workload = TcpStream::connect(&self.forward).await?;
        forward::tune(&workload);
        workload.write_all(&header).await?;
        Ok(workload)
    }
}

#[derive(Debug, thiserror::Error)]
enum HeaderError {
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
async fn addresses(
    stream: &mut TcpStream,
    peer: SocketAddr,
    is_proxy: bool,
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
        let is_header = proxy::is_header(&received) == Some(true);
        if !is_proxy {
            return if is_header { Err(HeaderError::Unexpected(peer.ip())) } else { Ok(own) };
        }
        let unreadable = if is_header { HeaderError::Malformed } else { HeaderError::Missing };
        let header = proxy::read(&received).map_err(|_| unreadable)?;
        let end = header.map_or(received.len(), |(_, len)| len);
        stream.read_exact(received.get_mut(taken..end).ok_or(HeaderError::Malformed)?).await?;
        if let Some((addresses, _)) = header {
            return Ok(addresses.unwrap_or(own));
        }
    }
}

/// What the workload is told of a client that has finished its handshake.
fn proxy_header(addresses: Addresses, tls: &ServerConnection) -> Result<Vec<u8>, IdentityTooLong> {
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

fn parse_forward(text: &str) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
    let loopback = if text.starts_with(':') && !text.starts_with("::") { "127.0.0.1" } else { "" };
    let HostPort { host, port } = format!("{loopback}{text}").parse()?;
    let port = port.ok_or("add the port, as in 127.0.0.1:8080")?;
    Ok(match host {
        // The C library reads an interface's name, but no brackets.
        Host::Scoped(_) => format!("{host}:{port}"),
        _ => Target { host, port }.to_string(),
    })
}
