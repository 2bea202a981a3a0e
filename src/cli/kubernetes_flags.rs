//! The flags that bear on Kubernetes.

use std::net::IpAddr;

use clap::builder::BoolishValueParser;

use crate::model::ObjectName;
use crate::model::address::ListenAddr;
use crate::model::hostname::Hostname;
use crate::source::{ClusterSettings, DEFAULT_CONTROLLER, DomainsMode, WebhookSettings};
use crate::sys;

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
    #[arg(
        long = "domains",
        id = "domains_mode",
        env = "SNIGATE_DOMAINS",
        value_name = "MODE",
        default_value = "auto"
    )]
    domains: DomainsMode,

    /// Serve the Ingresses of this class that have ingress-nginx's ssl-passthrough annotation
    #[arg(long, env = "SNIGATE_INGRESS_CLASS", value_name = "NAME", requires = "kubernetes")]
    ingress_class: Option<String>,

    /// The port for those Ingresses
    #[arg(long, env = "SNIGATE_INGRESS_PORT", value_name = "PORT", default_value = "443", value_parser = clap::value_parser!(u16).range(1..))]
    ingress_port: u16,

    /// Admit Pods here, and give the sidecar to those labelled with a Domain
    #[arg(long, env = "SNIGATE_WEBHOOK_LISTEN", value_name = "ADDR", requires = "kubernetes")]
    webhook_listen: Option<ListenAddr>,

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
            ingresses: self.ingress_class.clone().map(|class| (class, self.ingress_port)),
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
