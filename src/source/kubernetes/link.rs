//! The link to the API server, with a thread and a runtime of its own.

use std::io;
use std::sync::Arc;

use kube::Client;
use tokio::runtime::Handle;

use super::cluster::Cluster;
use super::lease::Lease;
use crate::model::text::with_causes;

#[derive(Clone)]
pub struct Link {
    pub client: Client,
    pub runtime: Handle,
    pub cluster: Arc<Cluster>,
    pub lease: Arc<Lease>,
    /// Of the Lease and the gateway's own Secrets.
    pub namespace: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("can't find Kubernetes credentials: {}", with_causes(.0))]
    Credentials(Box<kube::Error>),
    #[error("can't start the work on Kubernetes: {0}")]
    Thread(#[from] io::Error),
}

impl ConnectError {
    pub const HELP: &str = "run in a pod, or set KUBECONFIG";
}

impl Link {
    /// Finds the credentials and starts watching. The server needn't be up yet.
    pub async fn connect(namespace: Option<String>) -> Result<Self, ConnectError> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().thread_name("kubernetes").build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("kubernetes".to_owned())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        let client = handle.spawn(Client::try_default()).await.map_err(io::Error::other)?;
        let client = client.map_err(|error| ConnectError::Credentials(error.into()))?;
        let namespace = namespace.unwrap_or_else(|| client.default_namespace().to_owned());
        let (cluster, lease) =
            (Arc::new(Cluster::default()), Arc::new(Lease::new(client.clone(), &namespace)));
        cluster.watch(&client, &handle);
        Ok(Self { client, runtime: handle, cluster, lease, namespace })
    }
}
