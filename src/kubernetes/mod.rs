//! Kubernetes, as one more source of the model and one more store for Domains.
//!
//! Every replica watches, [lowers](lower) and serves by itself. The one that holds the [`lease`]
//! also writes [`status`] and Secrets.

mod cache;
mod cluster;
mod crds;
mod lease;
mod lower;
mod objects;
mod secrets;
mod source;
mod status;

use std::net::IpAddr;
use std::sync::Arc;

pub use crds::definitions;
use kube::Client;
pub use source::Source;
use tokio::runtime::Handle;

use self::cluster::Cluster;
use self::lease::Lease;
use self::secrets::Secrets;
use crate::domain::store::Store;
use crate::model::ObjectName;
use crate::model::text::with_causes;

const CONTROLLER: &str = "snigate.io/gateway";
const GATEWAY_GROUP: &str = "gateway.networking.k8s.io";
const NETWORKS_GROUP: &str = "networks.blanketops.dev";

#[derive(Clone, Default)]
pub struct Settings {
    /// Where listeners are bound; `None` is every address.
    pub bind: Option<IpAddr>,
    /// Of the Lease and the gateway's own Secrets; `None` is that of the credentials.
    pub namespace: Option<String>,
    /// What Gateways' status gives as their addresses.
    pub publish_addresses: Vec<String>,
    pub publish_service: Option<ObjectName>,
}

/// The link to the API server, with a thread and a runtime of its own.
#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    runtime: Handle,
    cluster: Arc<Cluster>,
    lease: Arc<Lease>,
    namespace: String,
    settings: Settings,
}

impl Kubernetes {
    /// Finds the credentials and starts watching. The server needn't be up yet.
    pub async fn connect(settings: Settings) -> Result<Self, String> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("kubernetes")
            .build()
            .map_err(|error| error.to_string())?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("kubernetes".to_owned());
        thread
            .spawn(move || runtime.block_on(std::future::pending::<()>()))
            .map_err(|error| error.to_string())?;
        let client = handle
            .spawn(Client::try_default())
            .await
            .map_err(|error| error.to_string())?
            .map_err(|error| with_causes(&error))?;
        let namespace = settings.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        let (cluster, lease) =
            (Arc::new(Cluster::default()), Arc::new(Lease::new(client.clone(), &namespace)));
        cluster.watch(&client, &handle);
        Ok(Self { client, runtime: handle, cluster, lease, namespace, settings })
    }

    pub fn store(&self) -> Arc<dyn Store> {
        Arc::new(Secrets(self.clone()))
    }
}
