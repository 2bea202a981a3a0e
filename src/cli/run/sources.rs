//! Chooses where configuration comes from and where Domains keep their state, and starts that.

use std::net::IpAddr;
use std::sync::Arc;

use clap::builder::BoolishValueParser;

use crate::admin::Subject;
use crate::cli::Failure;
use crate::cli::flags::RunFlags;
use crate::dataplane::Gateway;
use crate::domain::{Domains, Settings};
#[cfg(feature = "kubernetes")]
use crate::kubernetes::{self, Kubernetes, Source};
use crate::model::ObjectName;
use crate::source::Sink;
use crate::source::files::{ReloadHandle, Reloader, ServedFiles};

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
    #[arg(long, env = "SNIGATE_PUBLISH_ADDRESS", value_name = "ADDRESS", value_delimiter = ',', value_parser = crate::model::hostname::Hostname::parse)]
    publish_address: Vec<crate::model::hostname::Hostname>,

    /// A Service whose addresses go into Gateways' status
    #[arg(long, env = "SNIGATE_PUBLISH_SERVICE", value_name = "NAMESPACE/NAME")]
    publish_service: Option<ObjectName>,
}

pub enum Sources {
    Files,
    #[cfg(feature = "kubernetes")]
    Cluster(Box<Kubernetes>),
}

impl Sources {
    #[cfg(feature = "kubernetes")]
    pub async fn choose(flags: &KubernetesFlags) -> Result<Self, Failure> {
        if !flags.kubernetes {
            return Ok(Self::Files);
        }
        let settings = kubernetes::Settings {
            bind: flags.gateway_address,
            namespace: flags.gateway_namespace.clone(),
            publish_addresses: flags.publish_address.iter().map(ToString::to_string).collect(),
            publish_service: flags.publish_service.clone(),
        };
        let failed = |why| {
            Failure::new(
                format!("can't find Kubernetes credentials: {why}"),
                "run in a pod, or set KUBECONFIG",
            )
        };
        Ok(Self::Cluster(Box::new(Kubernetes::connect(settings).await.map_err(failed)?)))
    }

    #[cfg(not(feature = "kubernetes"))]
    pub async fn choose(flags: &KubernetesFlags) -> Result<Self, Failure> {
        let lacking = || {
            Failure::new(
                "this binary has no Kubernetes support",
                "use the image, or build with `--features kubernetes`",
            )
        };
        if flags.kubernetes { Err(lacking()) } else { Ok(Self::Files) }
    }

    pub fn domains(&self, flags: &RunFlags, settings: Settings, gateway: Arc<Gateway>) -> Domains {
        match self {
            Self::Files => {
                let folder = Arc::new(flags.domains.state.folder());
                Domains::new(gateway, settings, folder.clone(), Some(folder))
            }
            #[cfg(feature = "kubernetes")]
            Self::Cluster(kubernetes) => Domains::new(gateway, settings, kubernetes.store(), None),
        }
    }

    /// Returns once the first configuration is served, and goes on following it. `inherited` is an upgrade's.
    pub async fn start(
        self,
        flags: &RunFlags,
        inherited: ServedFiles,
        Subject { gateway, domains }: &Subject,
    ) -> Result<Option<ReloadHandle>, Failure> {
        let started = match self {
            Self::Files => follow_files(flags, inherited, domains.clone()).await?.map(Some),
            #[cfg(feature = "kubernetes")]
            Self::Cluster(kubernetes) => {
                let source = Source::synced(*kubernetes, gateway.clone(), domains.clone()).await;
                let started = match flags.config {
                    Some(_) => follow_files(flags, inherited, source.clone()).await?.map(Some),
                    None => source.offer(crate::source::Loaded::default()).then_some(None),
                };
                started.inspect(|_| source.follow())
            }
        };
        started.ok_or_else(|| Failure(gateway.config_status().errors.clone()))
    }
}

/// `None` if the first configuration is refused. Reloads go on in a thread of their own.
async fn follow_files(
    flags: &RunFlags,
    inherited: ServedFiles,
    sink: Arc<dyn Sink>,
) -> Result<Option<ReloadHandle>, Failure> {
    let mut loader = flags.loader();
    loader.inherit(inherited);
    let (mut reloader, handle) = Reloader::new(loader);
    let (started, start) = tokio::sync::oneshot::channel();
    let follow = move || {
        if reloader.start(&*sink) && started.send(()).is_ok() {
            reloader.run(&*sink);
        }
    };
    std::thread::Builder::new()
        .name("reload".to_owned())
        .spawn(follow)
        .map_err(Failure::system("start the reloader"))?;
    Ok(start.await.ok().map(|()| handle))
}
