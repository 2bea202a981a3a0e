//! The flags of `run`, which `check` and `explain` accept too.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::BoolishValueParser;

use super::domain_flags::DomainFlags;
use super::kubernetes_flags::KubernetesFlags;
use crate::controller::{History, Ledger, Refusal, Resolved, Settings, resolve};
use crate::manifest::{Options, ScopeFilter};
use crate::model::address::{AddressError, Host, HostPort, ListenAddr};
use crate::model::duration;
use crate::source::files::{OnError, Reader};
use crate::telemetry::log;

const DEFAULT_LISTEN: ListenAddr = ListenAddr::Every(8443);
pub const DEFAULT_ADMIN: &str = "127.0.0.1:9901";

#[derive(clap::Parser)]
pub struct RunFlags {
    /// A manifest file, or a folder of them [default: config]
    #[arg(long, short, env = "SNIGATE_CONFIG", value_name = "PATH")]
    pub config: Option<PathBuf>,

    /// Leave out manifests that set KEY to something else (repeatable)
    #[arg(long, env = "SNIGATE_SCOPE", value_name = "KEY=VALUE", value_delimiter = ',')]
    pub scope: Vec<ScopeFilter>,

    /// Where ingresses without `listen` accept connections; `:PORT` is every address (repeatable)
    /// [default: systemd's sockets, or :8443]
    #[arg(long, env = "SNIGATE_LISTEN", value_name = "ADDR", value_delimiter = ',')]
    pub listen: Vec<ListenAddr>,

    /// Threads that relay connections [default: the usable cores]
    #[arg(long, env = "SNIGATE_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,

    /// The read-only address for metrics and probes
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR|off", default_value = DEFAULT_ADMIN)]
    pub admin: AdminAddr,

    /// How long connections get to end after SIGTERM; `0s` waits for ever
    #[arg(long, env = "SNIGATE_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    pub drain_timeout: Duration,

    /// How long to go on accepting after SIGTERM, while `/readyz` fails
    #[arg(long, env = "SNIGATE_SHUTDOWN_DELAY", value_name = "DURATION", default_value = "0s", value_parser = duration::parse)]
    pub shutdown_delay: Duration,

    /// What a bad file does to the others
    #[arg(long, env = "SNIGATE_ON_ERROR", value_name = "MODE", default_value = "refuse")]
    pub on_error: OnError,

    /// Refuse a configuration that has warnings
    #[arg(long, env = "SNIGATE_STRICT", value_parser = BoolishValueParser::new())]
    pub strict: bool,

    /// Write one JSON line for each connection to this file, or with `-` to standard output
    #[arg(long, env = "SNIGATE_ACCESS_LOG", value_name = "PATH|-")]
    pub access_log: Option<PathBuf>,

    /// Keep the id of the process that takes signals in this file
    #[arg(long, env = "SNIGATE_PID_FILE", value_name = "PATH")]
    pub pid_file: Option<PathBuf>,

    /// Resolve endpoints here (repeatable) [default: the system's]
    #[arg(long, env = "SNIGATE_NAMESERVER", value_name = "ADDR", value_delimiter = ',', value_parser = parse_nameserver)]
    pub nameserver: Vec<SocketAddr>,

    /// Copy bulk flows too, instead of using splice(2)
    #[arg(long, env = "SNIGATE_NO_SPLICE", value_parser = BoolishValueParser::new())]
    pub no_splice: bool,

    #[command(flatten)]
    pub log: LogFlags,

    #[command(flatten)]
    pub domains: DomainFlags,

    #[command(flatten)]
    pub kubernetes: KubernetesFlags,
}

#[derive(Clone, Copy, clap::Args)]
pub struct LogFlags {
    /// The least severe messages to log
    #[arg(long, env = "SNIGATE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: log::Level,

    /// The form of the log on standard error
    #[arg(long, env = "SNIGATE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: log::Format,
}

impl RunFlags {
    /// The configuration as `run` would serve it, read once and without changing anything.
    pub fn load_offline(&self, strict: bool) -> Result<Resolved, Refusal> {
        let mut ledger = Ledger::new(Some(Arc::new(self.domains.state.folder())));
        let settings = Settings { strict, ..self.load_settings() };
        resolve(Some(&self.reader().read()), |_| Ok(()), ledger.read(), &History::default(), &settings)
    }

    pub fn load_settings(&self) -> Settings {
        let listen = if self.listen.is_empty() { vec![DEFAULT_LISTEN] } else { self.listen.clone() };
        Settings {
            manifests: Options { listen, scope: self.scope.clone() },
            on_error: self.on_error,
            strict: self.strict,
            platform_domain: self.domains.offline_settings().platform_domain,
        }
    }

    pub fn reader(&self) -> Reader {
        Reader::new(
            self.config.as_deref().unwrap_or("config".as_ref()),
            self.load_settings().manifests,
            self.on_error,
        )
    }
}

fn parse_nameserver(text: &str) -> Result<SocketAddr, AddressError> {
    match text.parse()? {
        HostPort { host: Host::Ip(ip), port } => Ok((ip, port.unwrap_or(53)).into()),
        _ => Err(AddressError::Ip(text.to_owned())),
    }
}

/// `None` for `off`.
#[derive(Clone, Copy)]
pub struct AdminAddr(pub Option<ListenAddr>);

impl FromStr for AdminAddr {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        (text != "off").then(|| text.parse()).transpose().map(Self)
    }
}
