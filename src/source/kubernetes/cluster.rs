//! The caches of all the kinds that snigate reads.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use tokio::runtime::Handle;

use super::cache::{Cache, Changes, Objects};
use super::crds::{Domain, Route};
use super::objects::{
    EndpointSlice, Gateway, GatewayClass, Kind, Namespace, ReferenceGrant, Secret, Service, TlsRoute,
};

/// A server that takes longer over one Namespace isn't known to work.
const PROBE_DEADLINE: Duration = Duration::from_secs(10);

macro_rules! cluster {
    ($($field:ident: $kind:ty),+ $(,)?) => {
        #[derive(Default)]
        pub struct Cluster {
            $(pub $field: Cache<$kind>,)+
            pub secrets: Cache<Secret>,
            pub changes: Changes,
        }

        /// What routing depends on, at one moment.
        pub struct Snapshot {
            $(pub $field: Objects<$kind>,)+
        }

        impl Cluster {
            pub fn watch(self: &Arc<Self>, client: &Client, runtime: &Handle) {
                let (cluster, client) = (self.clone(), client.clone());
                runtime.spawn(async move {
                    let works = || cluster.server_works(&client);
                    tokio::join!(
                        $(cluster.$field.follow(client.clone(), cluster.changes.clone(), works),)+
                        cluster.secrets.follow(client.clone(), cluster.changes.clone(), works),
                    );
                });
            }

            fn has_required_kinds(&self) -> bool {
                $((<$kind>::OPTIONAL || self.$field.is_synced()))&&+
            }

            /// `None` until every kind has been listed once.
            pub fn snapshot(&self) -> Option<Snapshot> {
                self.secrets.is_synced().then_some(())?;
                Some(Snapshot { $($field: self.$field.snapshot()?,)+ })
            }
        }
    };
}

cluster! {
    classes: GatewayClass,
    gateways: Gateway,
    tls_routes: TlsRoute,
    grants: ReferenceGrant,
    services: Service,
    slices: EndpointSlice,
    namespaces: Namespace,
    routes: Route,
    domains: Domain,
}

impl Cluster {
    /// Whether the server has listed every required kind, and still lists one: it may have restarted since.
    async fn server_works(&self, client: &Client) -> bool {
        let namespaces = Api::<DynamicObject>::all_with(client.clone(), &Namespace::resource());
        let one = ListParams::default().limit(1);
        self.has_required_kinds()
            && matches!(tokio::time::timeout(PROBE_DEADLINE, namespaces.list(&one)).await, Ok(Ok(_)))
    }
}
