//! The flags that bear on Kubernetes.

use std::net::IpAddr;

use clap::builder::BoolishValueParser;

use crate::model::ObjectName;
use crate::model::hostname::Hostname;
use crate::source::ClusterSettings;

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesFlags {
    /// Take the configuration from the API server, and from files only with --config
    #[arg(long, env = "SNIGATE_KUBERNETES", value_parser = BoolishValueParser::new(), conflicts_with = "on_certificate")]
    kubernetes: bool,

    /// Bind Gateways' ports here [default: every address]
    #[arg(long, env = "SNIGATE_GATEWAY_ADDRESS", value_name = "IP")]
    gateway_address: Option<IpAddr>,

    /// Of the Lease and the gateway's own Secrets [default: that of the credentials]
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
    /// `None` without `--kubernetes`.
    pub fn settings(&self) -> Option<ClusterSettings> {
        self.kubernetes.then(|| ClusterSettings {
            bind: self.gateway_address,
            namespace: self.gateway_namespace.clone(),
            publish_addresses: self.publish_address.iter().map(ToString::to_string).collect(),
            publish_service: self.publish_service.clone(),
        })
    }
}
