//! The flags of `run`, which `check`, `explain` and `diff` accept too.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use ipnet::IpNet;

use super::admin_client::{AdminFlag, DEFAULT_ADMIN};
use super::domain_flags::DomainFlags;
use super::output::{CommandError, CommandResult};
use crate::controller::{
    History, Ledger, LoadFlags, LoadRefusal, LoadSettings, Resolved, preview_cluster, resolve,
};
use crate::manifest::{Options, RouteFlag, ScopeFilter};
use crate::model::{
    AddressError, Hostname, ListenAddr, Networks, ObjectName, duration, parse_nameserver, parse_network,
};
use crate::source::files::{OnError, Reader};
use crate::source::{ClusterSettings, DEFAULT_CONTROLLER, DomainsMode, IngressSettings, WebhookSettings};
use crate::sys;
use crate::telemetry::log;

const DEFAULT_LISTEN: ListenAddr = ListenAddr::Every(8443);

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

    /// How many connections, and how many QUIC sessions, --offload has room for; more are relayed
    #[arg(long, env = "SNIGATE_OFFLOAD_FLOWS", value_name = "N", default_value = "65536")]
    #[arg(requires = "offload", value_parser = clap::value_parser!(u32).range(1..=1 << 23))]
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
    pub fn load_offline(&self, strict: bool) -> Result<Resolved, LoadRefusal> {
        let settings = LoadSettings { strict, ..self.load_settings() };
        let files = self.reader().map(|mut reader| reader.read());
        if let Some(cluster) = self.kubernetes.settings() {
            return preview_cluster(cluster, files.as_ref(), &settings);
        }
        let mut ledger = Ledger::new(Some(Arc::new(self.domains.state.folder())));
        resolve(files.as_ref(), |_| Ok(()), ledger.read(), &History::default(), &settings)
    }

    pub fn load_settings(&self) -> LoadSettings {
        let listen = if self.listen.is_empty() { vec![DEFAULT_LISTEN] } else { self.listen.clone() };
        LoadSettings {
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

    /// For the commands that take these flags and ask a gateway.
    pub fn gateway(&self) -> CommandResult<AdminFlag> {
        let help = "give the gateway's admin address";
        let admin = self.admin.0.map(|admin| AdminFlag { admin });
        admin.ok_or_else(|| CommandError::new("no gateway can be asked with `--admin off`", help))
    }

    /// `None` where `--route` or a cluster stands in for the files.
    pub fn reader(&self) -> Option<Reader> {
        let has_default = self.route.is_empty() && self.kubernetes.settings().is_none();
        let path = self.config.as_deref().or(has_default.then_some("config".as_ref()))?;
        Some(Reader::new(path, self.load_settings().manifests, self.on_error))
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

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesFlags {
    /// Take the configuration from the API server, and from files only with --config
    #[arg(long, env = "SNIGATE_KUBERNETES", value_parser = BoolishValueParser::new(), conflicts_with = "on_certificate")]
    kubernetes: bool,

    /// Serve the GatewayClasses that have this controllerName
    #[arg(long, env = "SNIGATE_CONTROLLER_NAME", value_name = "NAME", default_value = DEFAULT_CONTROLLER)]
    controller_name: String,

    /// Serve only this one of them, and only the Domains that are labelled for it (repeatable)
    #[arg(long, env = "SNIGATE_GATEWAY_CLASS", value_name = "NAME", value_delimiter = ',', value_parser = Hostname::parse, requires = "kubernetes")]
    gateway_class: Vec<Hostname>,

    /// Whether to serve Domains
    #[arg(id = "domains_mode", long = "domains")]
    #[arg(env = "SNIGATE_DOMAINS", value_name = "MODE", default_value = "auto")]
    domains: DomainsMode,

    /// Serve the Ingresses of this class that have ingress-nginx's ssl-passthrough annotation
    #[arg(long, env = "SNIGATE_INGRESS_CLASS", value_name = "NAME", requires = "kubernetes")]
    ingress_class: Option<String>,

    /// The port for those Ingresses
    #[arg(long, env = "SNIGATE_INGRESS_PORT", value_name = "PORT", default_value = "443", value_parser = clap::value_parser!(u16).range(1..))]
    ingress_port: u16,

    /// Peers that begin each connection to that port with a PROXY header (repeatable)
    #[arg(long, env = "SNIGATE_INGRESS_PROXY_PROTOCOL", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network, requires = "ingress_class")]
    ingress_proxy_protocol: Vec<IpNet>,

    /// Also take QUIC at that port
    #[arg(long, env = "SNIGATE_INGRESS_QUIC", value_parser = BoolishValueParser::new(), requires = "ingress_class")]
    ingress_quic: bool,

    /// Redirect plain HTTP from here to that port
    #[arg(long, env = "SNIGATE_INGRESS_HTTP_LISTEN", value_name = "ADDR", requires = "ingress_class")]
    ingress_http_listen: Option<ListenAddr>,

    /// Admit Pods here, and give the sidecar to those labelled with a Domain
    #[arg(long, env = "SNIGATE_WEBHOOK_LISTEN", value_name = "ADDR", requires = "kubernetes")]
    pub webhook_listen: Option<ListenAddr>,

    /// The name of the webhook's Service, and of its MutatingWebhookConfiguration
    #[arg(long, env = "SNIGATE_WEBHOOK_NAME", value_name = "NAME", default_value = "snigate-webhook")]
    webhook_name: String,

    /// The image of injected sidecars
    #[arg(long, env = "SNIGATE_SIDECAR_IMAGE", value_name = "IMAGE", default_value = concat!("snigate:", env!("CARGO_PKG_VERSION")))]
    sidecar_image: String,

    /// Bind Gateways' ports here [default: every address]
    #[arg(long, env = "SNIGATE_GATEWAY_ADDRESS", value_name = "IP")]
    gateway_address: Option<IpAddr>,

    /// The namespace of the Lease and the gateway's own Secrets [default: that of the credentials]
    #[arg(long, env = "SNIGATE_GATEWAY_NAMESPACE", value_name = "NAME")]
    gateway_namespace: Option<String>,

    /// An IP address or host name for Gateways' status (repeatable)
    #[arg(long, env = "SNIGATE_PUBLISH_ADDRESS", value_name = "ADDRESS", value_delimiter = ',', value_parser = Hostname::parse)]
    publish_address: Vec<Hostname>,

    /// A Service whose addresses go into Gateways' status
    #[arg(long, env = "SNIGATE_PUBLISH_SERVICE", value_name = "NAMESPACE/NAME")]
    publish_service: Option<ObjectName>,
}

impl KubernetesFlags {
    /// `None` without `--kubernetes`. The caller sets `challenges` and `strict`, which other flags give.
    pub fn settings(&self) -> Option<ClusterSettings> {
        self.kubernetes.then(|| ClusterSettings {
            bind: self.gateway_address,
            controller: self.controller_name.clone(),
            classes: self.gateway_class.iter().map(ToString::to_string).collect(),
            domains: self.domains,
            namespace: self.gateway_namespace.clone().unwrap_or_default(),
            ingresses: self.ingress_class.clone().map(|class| IngressSettings {
                class,
                port: self.ingress_port,
                proxy_peers: Networks::new(self.ingress_proxy_protocol.clone()),
                quic: self.ingress_quic,
                http_listen: self.ingress_http_listen,
            }),
            webhook: self.webhook_listen.map(|listen| WebhookSettings {
                listen,
                name: self.webhook_name.clone(),
                image: self.sidecar_image.clone(),
            }),
            challenges: None,
            strict: false,
            can_dial_transparently: sys::check_transparency().is_ok(),
            publish_addresses: self.publish_address.iter().map(ToString::to_string).collect(),
            publish_service: self.publish_service.clone(),
        })
    }
}
