//! `snigate sidecar`: ends TLS beside a plain-text workload, and admits only the identities that it is told to.

mod credentials;
mod forward;
mod identities;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

pub use self::credentials::Credentials;
pub use self::identities::Allowed;
use crate::pki::tls;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);

pub struct Sidecar {
    /// The workload's host and port.
    pub forward: String,
    /// Zero turns the timeout off.
    pub idle_timeout: Duration,
}

impl Sidecar {
    /// Accepts until `stop`, and gives the connections still open. Dropping them resets them.
    pub async fn serve(
        self,
        listener: TcpListener,
        credentials: Credentials,
        stop: impl Future,
    ) -> JoinSet<()> {
        let (sidecar, current) = (Arc::new(self), Arc::new(ArcSwapOption::empty()));
        let _reloading = Task::from(credentials.watch(current.clone()));
        let (mut connections, mut stop) = (JoinSet::new(), std::pin::pin!(stop));
        loop {
            tokio::select! {
                _ = &mut stop => return connections,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match (accepted, current.load_full()) {
                    (Ok((client, _)), Some(config)) => drop(connections.spawn(sidecar.clone().handle(client, config))),
                    // Until there is a certificate, connections are closed at once.
                    (Ok(_), None) => {}
                    (Err(error), _) => {
                        throttled!(warn, %error, "can't accept connections; backing off");
                        tokio::time::sleep(ACCEPT_BACK_OFF).await;
                    }
                },
            }
        }
    }

    async fn handle(self: Arc<Self>, client: TcpStream, config: Arc<ServerConfig>) {
        forward::tune(&client);
        let client = match tokio::time::timeout(
            HANDSHAKE_DEADLINE,
            TlsAcceptor::from(config).accept(client).into_fallible(),
        )
        .await
        {
            Ok(Ok(client)) => client,
            Ok(Err((error, client))) => {
                // Probes, the gateway's among them, send no certificate, or nothing at all.
                let cause = tls::cause(&error);
                if cause.is_some_and(|cause| *cause != rustls::Error::NoCertificatesPresented) {
                    throttled!(info, %error, "handshake refused");
                }
                return forward::close_after_alert(client).await;
            }
            Err(_) => return,
        };
        let connected = tokio::time::timeout(CONNECT_DEADLINE, TcpStream::connect(&self.forward)).await;
        match connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into())) {
            Ok(workload) => forward::relay(client, workload, self.idle_timeout).await,
            Err(error) => throttled!(warn, workload = self.forward, %error, "can't connect"),
        }
    }
}
