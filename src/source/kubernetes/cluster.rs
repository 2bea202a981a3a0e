//! The caches of all the kinds that snigate reads, and whether they are current.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use tokio::runtime::Handle;

use super::cache::{Cache, Changes};
use super::crds::{KubeDomain, KubeRoute};
use super::object::KubeObjects;
use super::objects::{
    BackendPolicy, EndpointSlice, ForeignSecret, GatewayClass, KubeGateway, KubeIngress, KubeKind,
    ListenerPolicy, Namespace, ReferenceGrant, RoutePolicy, Secret, Service, TlsRoute,
};
use super::presence::ListOutcome;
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
        pub struct ClusterSnapshot {
            $(pub $field: KubeObjects<$kind>,)+
        }

        impl Cluster {
            pub fn watch(self: &Arc<Self>, client: &Client, settings: &ClusterSettings, runtime: &Handle) {
                let cluster = self.clone();
                let client = client.clone();
                let settings = settings.clone();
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

            pub fn snapshot(&self) -> Option<ClusterSnapshot> {
                self.is_synced().then_some(())?;
                Some(ClusterSnapshot { $($field: self.$field.snapshot()?,)+ })
            }

            fn trouble(&self) -> Option<String> {
                None$(.or_else(|| self.$field.trouble()))+$(.or_else(|| self.$other.trouble()))+
            }
        }
    };
}

cluster! {
    classes: GatewayClass, Gateways;
    gateways: KubeGateway, Gateways;
    tls_routes: TlsRoute, Gateways;
    grants: ReferenceGrant, Gateways;
    services: Service, Gateways;
    slices: EndpointSlice, Gateways;
    namespaces: Namespace, Gateways;
    ingresses: KubeIngress, Ingresses;
    listener_policies: ListenerPolicy, Policies;
    route_policies: RoutePolicy, Policies;
    backend_policies: BackendPolicy, Policies;
    routes: KubeRoute, Domains;
    domains: KubeDomain, Domains;
    [secrets: Secret, foreign_secrets: ForeignSecret]
}

impl Cluster {
    /// When the caches were last known to be current, and why they aren't now.
    pub fn freshness(&self) -> (Option<Instant>, Option<String>) {
        let (current_at, error) = locked(&self.heartbeat).clone();
        (current_at, error.or_else(|| self.trouble()))
    }

    async fn follow<K: KubeKind>(
        &self,
        cache: &Cache<K>,
        purpose: Purpose,
        client: &Client,
        settings: &ClusterSettings,
    ) {
        let is_optional = match (purpose, settings.domains) {
            (Purpose::Ingresses, _) if settings.ingresses.is_none() => {
                return cache.replace(KubeObjects::new(), &self.changes);
            }
            (Purpose::Domains, DomainsMode::Off) => return cache.replace(KubeObjects::new(), &self.changes),
            (Purpose::Policies, _) | (Purpose::Domains, DomainsMode::Auto) => true,
            _ => false,
        };
        let help = match purpose {
            Purpose::Domains => {
                "Domains may enforce mTLS, so install their CRDs and RBAC, or pass `--domains off`"
            }
            _ => "install this kind's CRD, and snigate's RBAC for it",
        };
        // A policy or a Domain may hold a guard, so only the lack of its CRD excuses it. The server checks rights first,
        // and so a 403 doesn't tell whether there is one.
        let judge_refusal = || async {
            // A server that is starting refuses every kind.
            if !is_optional || !self.has_gateway_kinds() || probe(client).await.is_err() {
                return ListOutcome::Failed;
            }
            let is_needed = async {
                // Routes and Secrets are read only for Domains.
                let has_user = purpose != Purpose::Domains || is_defined::<KubeDomain>(client).await?;
                Ok::<_, kube::Error>(has_user && (K::GROUP.is_empty() || is_defined::<K>(client).await?))
            };
            match tokio::time::timeout(PROBE_DEADLINE, is_needed).await {
                Ok(Ok(true)) => ListOutcome::Denied,
                Ok(Ok(false)) => ListOutcome::Refused,
                _ => ListOutcome::Failed,
            }
        };
        cache.follow(client, &self.changes, help, judge_refusal).await;
    }

    async fn keep_heartbeat(&self, client: &Client) {
        let _ = self.changes.wanted.subscribe().wait_for(|()| self.is_synced()).await;
        locked(&self.heartbeat).0 = Some(Instant::now());
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let error =
                probe(client).await.err().map(|error| format!("the API server doesn't answer: {error}"));
            let is_current = error.is_none() && self.trouble().is_none();
            let mut heartbeat = locked(&self.heartbeat);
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

/// Whether the server has the kind's CRD, in any version. Discovery needs no right.
async fn is_defined<K: KubeKind>(client: &Client) -> kube::Result<bool> {
    let groups = client.list_api_groups().await?.groups;
    for version in groups.into_iter().filter(|group| group.name == K::GROUP).flat_map(|group| group.versions)
    {
        let served = client.list_api_group_resources(&version.group_version).await?;
        if served.resources.iter().any(|resource| resource.name == K::PLURAL) {
            return Ok(true);
        }
    }
    Ok(false)
}
