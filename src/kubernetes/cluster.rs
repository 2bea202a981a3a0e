//! The caches of all the kinds that snigate reads.

use std::sync::Arc;

use kube::Client;
use tokio::runtime::Handle;

use super::cache::{Cache, Changes, Objects};
use super::crds::{Domain, Route};
use super::objects::{
    EndpointSlice, Gateway, GatewayClass, Namespace, ReferenceGrant, Secret, Service, TlsRoute,
};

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
                    tokio::join!(
                        $(cluster.$field.follow(client.clone(), cluster.changes.clone()),)+
                        cluster.secrets.follow(client.clone(), cluster.changes.clone()),
                    );
                });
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
