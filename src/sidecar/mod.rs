//! `snigate sidecar`: ends TLS beside a plain-text workload, and admits only the identities that it is told to.

mod connections;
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

use self::connections::{Connections, Pending};
pub use self::credentials::Credentials;
pub use self::identities::Allowed;
use self::proxied::HeaderError;
use crate::model::Networks;
use crate::model::address::unmapped;
use crate::pki::tls;
use crate::protocol::proxy::Addresses;
use crate::sys::task::Task;
use crate::sys::task::within;
use crate::telemetry::log::throttled;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Sidecar {
    /// The workload's host and port.
    pub forward: String,
    /// Zero turns the timeout off.
    pub idle_timeout: Duration,
    /// The peers that begin each connection with a PROXY header.
    pub proxies: Networks,
    pub send_proxy_protocol: bool,
    /// The limit on open files may allow fewer.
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
        let mut connections = Connections::new(self.max_connections);
        let (sidecar, current) = (Arc::new(self), Arc::new(ArcSwapOption::empty()));
        let _reloading = Task::from(credentials.watch(current.clone()));
        let mut stop = std::pin::pin!(stop);
        loop {
            let accepted = tokio::select! {
                _ = &mut stop => break,
                () = connections.tidy() => continue,
                accepted = listener.accept() => accepted,
            };
            match (accepted, current.load_full()) {
                (Ok((client, peer)), Some(config)) => {
                    let handle = |pending| sidecar.clone().handle(client, unmapped(peer), config, pending);
                    connections.admit(handle).await;
                }
                // Until there is a certificate, connections are closed at once.
                (Ok(_), None) => {}
                (Err(error), _) => {
                    throttled!(warn, %error, "can't accept connections; backing off");
                    tokio::time::sleep(ACCEPT_BACK_OFF).await;
                }
            }
        }
        connections.into_tasks()
    }

    async fn handle(
        self: Arc<Self>,
        client: TcpStream,
        peer: SocketAddr,
        config: Arc<ServerConfig>,
        pending: Pending,
    ) {
        forward::tune(&client);
        let Some((client, addresses)) = self.handshake(client, peer, config).await else { return };
        drop(pending);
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
