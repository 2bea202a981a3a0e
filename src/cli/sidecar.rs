//! `snigate sidecar`

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::failure::Failure;
use super::flags::LogFlags;
use super::run::{Signals, block_on};
use crate::model::address::{AddressError, Host, HostPort, ListenAddr, Target};
use crate::model::network::parse_network;
use crate::model::{Networks, duration};
use crate::net::bind;
use crate::pki::IdentityPattern;
use crate::sidecar::{Credentials, Sidecar};

#[derive(clap::Args)]
pub struct SidecarFlags {
    /// Where TLS is accepted
    #[arg(long, env = "SNIGATE_LISTEN", value_name = "ADDR")]
    listen: ListenAddr,

    /// The plain-text workload
    #[arg(long, env = "SNIGATE_FORWARD", value_name = "ADDR", value_parser = parse_forward)]
    forward: String,

    /// The folder with tls.crt and tls.key, which may come and change later
    #[arg(long, env = "SNIGATE_CERT_DIR", value_name = "DIR")]
    cert_dir: PathBuf,

    /// Demand a client certificate from this CA
    #[arg(long, env = "SNIGATE_CLIENT_CA", value_name = "FILE", requires = "allow")]
    client_ca: Option<PathBuf>,

    /// A SPIFFE id to admit; a trailing `*` covers many (repeatable)
    #[arg(long, env = "SNIGATE_ALLOW", value_name = "ID", value_delimiter = ',', requires = "client_ca")]
    allow: Vec<IdentityPattern>,

    /// The protocols that the workload speaks, such as h2, to agree on by ALPN
    #[arg(long, env = "SNIGATE_ALPN", value_name = "ID,ID", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    alpn: Vec<String>,

    /// Peers that begin each connection with a PROXY header, such as a gateway with `proxyProtocol` (repeatable)
    #[arg(long, env = "SNIGATE_ACCEPT_PROXY_PROTOCOL", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    accept_proxy_protocol: Vec<IpNet>,

    /// Give the workload the client's address and identity in a PROXY v2 header
    #[arg(long, env = "SNIGATE_SEND_PROXY_PROTOCOL", value_parser = clap::builder::BoolishValueParser::new())]
    send_proxy_protocol: bool,

    /// How many connections may be open at once [default: what the limit on open files allows]
    #[arg(long, env = "SNIGATE_MAX_CONNECTIONS", value_name = "N")]
    max_connections: Option<NonZeroUsize>,

    /// Reset a connection on which no byte has moved for this long; `0s` is never
    #[arg(long, env = "SNIGATE_IDLE_TIMEOUT", value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    idle_timeout: Duration,

    /// How long connections get to end after SIGTERM; `0s` waits for ever
    #[arg(long, env = "SNIGATE_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    drain_timeout: Duration,

    #[command(flatten)]
    log: LogFlags,
}

pub fn run(flags: SidecarFlags) -> Result<(), Failure> {
    block_on(flags.log, async {
        let mut signals = Signals::new().map_err(Failure::system("handle signals"))?;
        let listener = bind::listener(flags.listen)?;
        tracing::info!(address = %flags.listen, "listening");
        let credentials = Credentials {
            folder: flags.cert_dir,
            client_ca: flags.client_ca,
            allowed: flags.allow,
            alpn: flags.alpn,
        };
        let sidecar = Sidecar {
            forward: flags.forward,
            idle_timeout: flags.idle_timeout,
            proxies: Networks::new(flags.accept_proxy_protocol),
            send_proxy_protocol: flags.send_proxy_protocol,
            max_connections: flags.max_connections,
        };
        let mut open = sidecar.serve(listener, credentials, signals.stop()).await;
        tokio::select! {
            () = async { while open.join_next().await.is_some() {} } => {}
            () = tokio::time::sleep(flags.drain_timeout), if !flags.drain_timeout.is_zero() => {}
            () = signals.stop() => {}
        }
        open.shutdown().await;
        Ok(())
    })
}

#[derive(Debug, thiserror::Error)]
enum ForwardError {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("add the port, as in 127.0.0.1:8080")]
    NoPort,
}

fn parse_forward(text: &str) -> Result<String, ForwardError> {
    let text = if text.starts_with(':') && !text.starts_with("::") {
        format!("127.0.0.1{text}")
    } else {
        text.to_owned()
    };
    let HostPort { host, port } = text.parse::<HostPort>()?;
    let port = port.ok_or(ForwardError::NoPort)?;
    Ok(match host {
        // The C library reads an interface's name, but no brackets.
        Host::Scoped(_) => format!("{host}:{port}"),
        _ => Target { host, port }.to_string(),
    })
}
