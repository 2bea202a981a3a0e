//! The caches of all the kinds that snigate reads, and whether they are current.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use tokio::runtime::Handle;

use super::cache::{Cache, Changes, Need};
use super::crds::{Domain, Route};
use super::names::POLICY_GROUP;
use super::object::Objects;
use super::objects::{
    BackendPolicy, EndpointSlice, ForeignSecret, Gateway, GatewayClass, Ingress, Kind, ListenerPolicy,
    Namespace, ReferenceGrant, RoutePolicy, Secret, Service, TlsRoute,
};
use crate::model::text::with_causes;
use crate::source::{ClusterSettings, DomainsMode};
use crate::sys::task::{locked, within};

/// A server that takes longer over one small question isn't known to work.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);
/// A watch is silent both when nothing changes and when the server has gone, so the server is asked this often.
const HEARTBEAT: Duration = Duration::from_secs(3);

/// What a kind is read for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Gateways,
    Ingresses,
    Policies,
    Domains,
}

macro_rules! cluster {
    ($($field:ident: $kind:ty, $purpose:ident;)+ [$($other:ident: $other_kind:ty),+]) => {
        #[derive(Default)]
        pub struct Cluster {
            $(pub $field: Cache<$kind>,)+
            $(pub $other: Cache<$other_kind>,)+
            pub changes: Changes,
            /// When all of it was last known to be current, and why the server failed the latest heartbeat.
            heartbeat: Mutex<(Option<Instant>, Option<String>)>,
        }

        /// What routing depends on, at one moment.
        #[derive(Default)]
        pub struct Snapshot {
            $(pub $field: Objects<$kind>,)+
        }

        impl Cluster {
            pub fn watch(self: &Arc<Self>, client: &Client, settings: &ClusterSettings, runtime: &Handle) {
                let (cluster, client, settings) = (self.clone(), client.clone(), settings.clone());
                runtime.spawn(async move {
                    tokio::join!(
                        $(cluster.follow(&cluster.$field, Purpose::$purpose, &client, &settings),)+
                        $(cluster.follow(&cluster.$other, Purpose::Domains, &client, &settings),)+
                        cluster.keep_heartbeat(&client),
                    );
                });
            }

            fn has_gateway_kinds(&self) -> bool {
                $((Purpose::$purpose != Purpose::Gateways || self.$field.is_synced()))&&+
            }

            /// Whether every kind has been listed once.
            pub fn is_synced(&self) -> bool {
                $(self.$field.is_synced())&&+ && $(self.$other.is_synced())&&+
            }

            pub fn snapshot(&self) -> Option<Snapshot> {
                self.is_synced().then_some(())?;
                Some(Snapshot { $($field: self.$field.snapshot()?,)+ })
            }

            fn trouble(&self) -> Option<String> {
                None$(.or_else(|| self.$field.trouble()))+$(.or_else(|| self.$other.trouble()))+
            }
        }
    };
}

cluster! {
    classes: GatewayClass, Gateways;
    gateways: Gateway, Gateways;
    tls_routes: TlsRoute, Gateways;
    grants: ReferenceGrant, Gateways;
    services: Service, Gateways;
    slices: EndpointSlice, Gateways;
    namespaces: Namespace, Gateways;
    ingresses: Ingress, Ingresses;
    listener_policies: ListenerPolicy, Policies;
    route_policies: RoutePolicy, Policies;
    backend_policies: BackendPolicy, Policies;
    routes: Route, Domains;
    domains: Domain, Domains;
    [secrets: Secret, foreign_secrets: ForeignSecret]
}

impl Cluster {
    /// When it was last known to be current, and why it isn't now.
    pub fn freshness(&self) -> (Option<Instant>, Option<String>) {
        let (current_at, error) = locked(&self.heartbeat).clone();
        (current_at, error.or_else(|| self.trouble()))
    }

    async fn follow<K: Kind>(
        &self,
        cache: &Cache<K>,
        purpose: Purpose,
        client: &Client,
        settings: &ClusterSettings,
    ) {
        let need = match (purpose, settings.domains) {
            (Purpose::Ingresses, _) if settings.ingresses.is_none() => Need::Unused,
            (Purpose::Domains, DomainsMode::Off) => Need::Unused,
            (Purpose::Policies, _) | (Purpose::Domains, DomainsMode::Auto) => Need::Optional,
            _ => Need::Required,
        };
        // The server may have restarted since it listed the others. A policy may hold a guard, so only the want of
        // its CRD excuses it, and not that of a right.
        let is_absence = || async {
            self.has_gateway_kinds()
                && probe(client).await.is_ok()
                && (purpose != Purpose::Policies || lacks_policy::<K>(client).await)
        };
        cache.follow(client, &self.changes, need, is_absence).await;
    }

    async fn keep_heartbeat(&self, client: &Client) {
        let _ = self.changes.wanted.subscribe().wait_for(|()| self.is_synced()).await;
        locked(&self.heartbeat).0 = Some(Instant::now());
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let error =
                probe(client).await.err().map(|error| format!("the API server doesn't answer: {error}"));
            let (is_current, mut heartbeat) =
                (error.is_none() && self.trouble().is_none(), locked(&self.heartbeat));
            *heartbeat = (is_current.then(Instant::now).or(heartbeat.0), error);
        }
    }
}

async fn probe(client: &Client) -> std::io::Result<()> {
    let namespaces = Api::<DynamicObject>::all_with(client.clone(), &Namespace::resource("v1"));
    let list = async {
        namespaces
            .list(&ListParams::default().limit(1))
            .await
            .map_err(|error| std::io::Error::other(with_causes(&error)))
    };
    within(PROBE_DEADLINE, list).await.map(drop)
}

/// Asks by discovery, which needs no right.
async fn lacks_policy<K: Kind>(client: &Client) -> bool {
    let group = format!("{POLICY_GROUP}/{}", K::VERSIONS[0]);
    match tokio::time::timeout(PROBE_DEADLINE, client.list_api_group_resources(&group)).await {
        Ok(Ok(served)) => served.resources.iter().all(|resource| resource.name != K::PLURAL),
        Ok(Err(kube::Error::Api(status))) => status.code == 404,
        _ => false,
    }
}
