//! The flags of `run`, which `check`, `explain` and `diff` accept too.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use ipnet::IpNet;

use super::domain_flags::DomainFlags;
use super::failure::Failure;
use super::kubernetes_flags::KubernetesFlags;
use crate::controller::{History, Ledger, LoadFlags, Refusal, Resolved, Settings, preview_cluster, resolve};
use crate::dataplane::offload::OffloadSettings;
use crate::manifest::{Options, RouteFlag, ScopeFilter};
use crate::model::address::{AddressError, Host, HostPort, ListenAddr};
use crate::model::duration;
use crate::model::hostname::Hostname;
use crate::model::network::parse_network;
use crate::source::files::{OnError, Reader};
use crate::telemetry::log;

const DEFAULT_LISTEN: ListenAddr = ListenAddr::Every(8443);
pub const DEFAULT_ADMIN: &str = "127.0.0.1:9901";

#[derive(clap::Parser)]
pub struct RunFlags {
    /// A manifest file, or a folder of them; --route takes the place of the default [default: config]
    #[arg(long, short, env = "SNIGATE_CONFIG", value_name = "PATH")]
    pub config: Option<PathBuf>,

    /// Serve this name from these addresses, without a file (repeatable)
    #[arg(long, env = "SNIGATE_ROUTE", value_name = "NAME=ADDRESS[,ADDRESS]", value_delimiter = ';')]
    pub route: Vec<RouteFlag>,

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

    /// The read-only address for the live page, the commands, metrics and probes
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR|off", default_value = DEFAULT_ADMIN)]
    pub admin: AdminAddr,

    /// A name that --admin answers for, besides IP addresses and localhost (repeatable)
    #[arg(long, env = "SNIGATE_ADMIN_HOST", value_name = "NAME", value_delimiter = ',', value_parser = Hostname::parse)]
    pub admin_host: Vec<Hostname>,

    /// An address that serves only /metrics, /healthz and /readyz
    #[arg(long, env = "SNIGATE_METRICS", value_name = "ADDR")]
    pub metrics: Option<ListenAddr>,

    /// Peers that may send a PROXY header to --admin, --metrics and --acme-listen (repeatable)
    #[arg(long, env = "SNIGATE_ADMIN_PROXY_PROTOCOL", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    pub admin_proxy_protocol: Vec<IpNet>,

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

    #[command(flatten)]
    pub control: ControlFlag,

    /// Resolve endpoints here (repeatable) [default: the system's]
    #[arg(long, env = "SNIGATE_NAMESERVER", value_name = "ADDR", value_delimiter = ',', value_parser = parse_nameserver)]
    pub nameserver: Vec<SocketAddr>,

    /// Copy bulk flows too, instead of using splice(2)
    #[arg(long, env = "SNIGATE_NO_SPLICE", value_parser = BoolishValueParser::new())]
    pub no_splice: bool,

    /// Let the kernel forward established connections on this network interface (repeatable)
    #[arg(long, env = "SNIGATE_OFFLOAD", value_name = "INTERFACE|all", value_delimiter = ',')]
    pub offload: Vec<String>,

    /// How many connections --offload has room for; more are relayed
    #[arg(
        long,
        env = "SNIGATE_OFFLOAD_FLOWS",
        value_name = "N",
        default_value = "65536",
        requires = "offload"
    )]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 23))]
    pub offload_flows: u32,

    #[command(flatten)]
    pub log: LogFlags,

    #[command(flatten)]
    pub domains: DomainFlags,

    #[command(flatten)]
    pub kubernetes: KubernetesFlags,
}

#[derive(Clone, Default, clap::Args)]
pub struct ControlFlag {
    /// The Unix socket for `snigate connections --cut` [default: $RUNTIME_DIRECTORY/control, else none]
    #[arg(long, env = "SNIGATE_CONTROL", value_name = "PATH")]
    pub control: Option<PathBuf>,
}

impl ControlFlag {
    pub fn path(&self) -> Option<PathBuf> {
        let of_service = || {
            let folders = std::env::var_os("RUNTIME_DIRECTORY").filter(|folders| !folders.is_empty())?;
            Some(std::env::split_paths(&folders).next()?.join("control"))
        };
        self.control.clone().or_else(of_service)
    }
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
        let settings = Settings { strict, ..self.load_settings() };
        if let Some(cluster) = self.kubernetes.settings() {
            let files = self.reader().filter(|_| self.config.is_some()).map(|mut reader| reader.read());
            return preview_cluster(cluster, files.as_ref(), &settings);
        }
        let mut ledger = Ledger::new(Some(Arc::new(self.domains.state.folder())));
        resolve(
            self.reader().map(|mut reader| reader.read()).as_ref(),
            |_| Ok(()),
            ledger.read(),
            &History::default(),
            &settings,
        )
    }

    pub fn load_settings(&self) -> Settings {
        let listen = if self.listen.is_empty() { vec![DEFAULT_LISTEN] } else { self.listen.clone() };
        Settings {
            manifests: Options {
                listen,
                scope: self.scope.clone(),
                routes: (!self.route.is_empty()).then(|| RouteFlag::file(&self.route).into()),
            },
            on_error: self.on_error,
            strict: self.strict,
            platform_domain: self.domains.offline_settings().platform_domain,
        }
    }

    pub fn load_flags(&self) -> LoadFlags {
        let settings = self.load_settings();
        LoadFlags {
            listen: settings.manifests.listen.iter().map(ToString::to_string).collect(),
            scope: self.scope.iter().map(ToString::to_string).collect(),
            route: self.route.iter().map(ToString::to_string).collect(),
            platform_domain: settings.platform_domain.as_ref().map(ToString::to_string),
            strict: self.strict,
            kubernetes: self.kubernetes.settings().is_some(),
        }
    }

    pub fn offload_settings(&self) -> Option<OffloadSettings> {
        let settings = OffloadSettings { interfaces: self.offload.clone(), flows: self.offload_flows };
        (!self.offload.is_empty()).then_some(settings)
    }

    /// For the commands that take these flags and ask a gateway.
    pub fn gateway(&self) -> Result<ListenAddr, Failure> {
        let help = "give the gateway's admin address";
        self.admin.0.ok_or_else(|| Failure::new("no gateway can be asked with `--admin off`", help))
    }

    /// `None` where `--route` stands in for the files.
    pub fn reader(&self) -> Option<Reader> {
        let path = self.config.as_deref().or(self.route.is_empty().then_some("config".as_ref()))?;
        Some(Reader::new(path, self.load_settings().manifests, self.on_error))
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
