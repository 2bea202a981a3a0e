//! The link to the API server, with a thread and a runtime of its own.

use std::io;
use std::sync::Arc;

use kube::Client;
use tokio::runtime::Handle;

use super::cluster::Cluster;
use super::lease::Lease;
use super::names;
use crate::model::text::with_causes;
use crate::source::{ClusterSettings, DomainsMode};

#[derive(Clone)]
pub struct Link {
    pub client: Client,
    pub runtime: Handle,
    pub cluster: Arc<Cluster>,
    pub lease: Arc<Lease>,
    pub settings: Arc<ClusterSettings>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("can't find Kubernetes credentials: {}", with_causes(.0))]
    Credentials(Box<kube::Error>),
    #[error("can't start the work on Kubernetes: {0}")]
    Thread(#[from] io::Error),
    #[error("`--webhook-listen` can't go with `--domains off`")]
    WebhookWithoutDomains,
    #[error("{0}; this is `--webhook-listen`")]
    Webhook(#[from] crate::net::BindError),
    #[error("can't read the cluster: {0}")]
    Unlisted(String),
}

impl ConnectError {
    pub fn help(&self) -> &'static str {
        match self {
            Self::Credentials(_) | Self::Thread(_) => "run in a pod, or set KUBECONFIG",
            Self::WebhookWithoutDomains => "write `--domains on`, since the sidecar needs its Domain",
            Self::Webhook(_) => "choose another address",
            Self::Unlisted(_) => "check that the credentials may list what the gateway lists",
        }
    }
}

impl Link {
    /// Finds the credentials and starts watching. The server needn't be up yet.
    pub async fn connect(mut settings: ClusterSettings) -> Result<Self, ConnectError> {
        match (&settings.webhook, settings.domains) {
            (Some(_), DomainsMode::Off) => return Err(ConnectError::WebhookWithoutDomains),
            (Some(_), _) => settings.domains = DomainsMode::On,
            (None, _) => {}
        }
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().thread_name("kubernetes").build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("kubernetes".to_owned())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        let client = handle.spawn(Client::try_default()).await.map_err(io::Error::other)?;
        let client = client.map_err(|error| ConnectError::Credentials(error.into()))?;
        if settings.namespace.is_empty() {
            settings.namespace = client.default_namespace().to_owned();
        }
        let lease = Arc::new(Lease::new(client.clone(), &settings.namespace, names::installation(&settings)));
        let cluster = Arc::new(Cluster::default());
        cluster.watch(&client, &settings, &handle);
        Ok(Self { client, runtime: handle, cluster, lease, settings: settings.into() })
    }
}
