//! `snigate sidecar`: ends TLS beside a plain-text workload, and admits only the identities that it is told to.

mod credentials;
mod forward;
mod identities;
mod proxied;

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub use self::credentials::Credentials;
use self::proxied::HeaderError;
use crate::model::Networks;
use crate::model::address::unmapped;
use crate::net::{Acceptor, Evictable};
use crate::pki::tls;
use crate::protocol::proxy::Addresses;
use crate::sys;
use crate::sys::task::{Task, within};
use crate::telemetry::log::throttled;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// For the standard streams, the runtime, the listener, the certificate's files, and a client that waits for room.
const SPARE_DESCRIPTORS: usize = 24;

#[derive(Default)]
pub struct Sidecar {
    /// The workload's host and port.
    pub forward: String,
    /// Zero turns the timeout off.
    pub idle_timeout: Duration,
    /// The peers that begin each connection with a PROXY header.
    pub proxies: Networks,
    pub send_proxy_protocol: bool,
    /// The limit on open files may lower this.
    pub max_connections: Option<NonZeroUsize>,
}

impl Sidecar {
    /// Accepts until `stop`, and gives the connections still open. Dropping them resets them.
    pub async fn serve(
        self,
        listener: TcpListener,
        credentials: Credentials,
        stop: impl Future,
    ) -> JoinSet<()> {
        let acceptor = Acceptor::new("sidecar", self.connection_limit()).trimming_the_heap();
        let sidecar = Arc::new(self);
        let config = Arc::new(ArcSwapOption::empty());
        let _reloading = Task::from(credentials.watch(config.clone()));
        let handle = |(client, peer), evictable| {
            sidecar.clone().handle(client, unmapped(peer), config.load_full(), evictable)
        };
        acceptor.run(|| listener.accept(), stop, handle).await
    }

    fn connection_limit(&self) -> usize {
        let files = sys::raise_file_limit();
        let possible = (files.saturating_sub(SPARE_DESCRIPTORS) / 2).max(1);
        let wanted = self.max_connections.map_or(possible, NonZeroUsize::get);
        if wanted > possible {
            tracing::warn!(
                files,
                possible,
                "the limit on open files allows fewer than `--max-connections`; raise `ulimit -n`"
            );
        }
        wanted.min(possible)
    }

    async fn handle(
        self: Arc<Self>,
        client: TcpStream,
        peer: SocketAddr,
        config: Option<Arc<ServerConfig>>,
        evictable: Evictable,
    ) {
        // Until there is a certificate, connections are closed at once.
        let Some(config) = config else { return };
        forward::tune(&client);
        let Some((client, addresses)) = self.handshake(client, peer, config).await else { return };
        drop(evictable);
        let header = match self.send_proxy_protocol.then(|| proxied::header(addresses, client.get_ref().1)) {
            Some(Ok(header)) => header,
            Some(Err(error)) => {
                throttled!(warn, client = %addresses.client, %error, "client refused");
                return;
            }
            None => Vec::new(),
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
        let addresses =
            match timeout_at(deadline, proxied::addresses(&mut client, peer, &self.proxies)).await.ok()? {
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
