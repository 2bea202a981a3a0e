//! The link to the API server: a thread of its own, which keeps the caches of all the kinds that snigate reads current.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use tokio::runtime::{Builder, Handle};

use super::cache::{Cache, Changes, ListOutcome};
use super::lease::Lease;
use super::objects::{
    BackendPolicy, EndpointSlice, ForeignSecret, GatewayClass, KubeDomain, KubeGateway, KubeIngress,
    KubeKind, KubeObjects, KubeRoute, ListenerPolicy, Namespace, ReferenceGrant, RoutePolicy, Secret,
    Service, TcpRoute, TlsRoute,
};
use crate::model::with_causes;
use crate::source::{ClusterSettings, DomainsMode};
use crate::sys::task::{locked, within};

#[derive(Clone)]
pub struct ClusterLink {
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

impl ClusterLink {
    /// Finds the credentials and starts watching. The server needn't be up yet.
    pub async fn connect(mut settings: ClusterSettings) -> Result<Self, ConnectError> {
        match (&settings.webhook, settings.domains) {
            (Some(_), DomainsMode::Off) => return Err(ConnectError::WebhookWithoutDomains),
            (Some(_), _) => settings.domains = DomainsMode::On,
            (None, _) => {}
        }
        let runtime = Builder::new_current_thread().enable_all().thread_name("kubernetes").build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("kubernetes".to_owned());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        let client = handle.spawn(Client::try_default()).await.map_err(io::Error::other)?;
        let client = client.map_err(|error| ConnectError::Credentials(error.into()))?;
        if settings.namespace.is_empty() {
            settings.namespace = client.default_namespace().to_owned();
        }
        let lease = Arc::new(Lease::new(client.clone(), &settings));
        let link =
            Self { client, runtime: handle, cluster: Arc::default(), lease, settings: settings.into() };
        let Self { client, cluster, settings, .. } = link.clone();
        link.runtime.spawn(async move { cluster.watch(&client, &settings).await });
        Ok(link)
    }
}

/// A server that takes longer over one small question isn't known to work.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);
/// A watch is silent both when nothing changes and when the server has gone, so the server is asked this often.
const HEARTBEAT: Duration = Duration::from_secs(3);

/// What a kind is read for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// Every cluster has these kinds, and every route needs them.
    Backends,
    Gateways,
    /// Without these, TCP listeners aren't served, and all else is.
    TcpRoutes,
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
            /// Why no TCPRoute can be read.
            pub tcp_fault: Option<&'static str>,
        }

        impl Cluster {
            /// Keeps every cache current, for ever.
            async fn watch(&self, client: &Client, settings: &ClusterSettings) {
                tokio::join!(
                    $(self.follow(&self.$field, Purpose::$purpose, client, settings),)+
                    $(self.follow(&self.$other, Purpose::Domains, client, settings),)+
                    self.keep_heartbeat(client),
                );
            }

            fn has_kinds_for(&self, purpose: Purpose) -> bool {
                $((Purpose::$purpose != purpose || self.$field.is_synced()))&&+
            }

            /// Whether every kind has been listed once.
            pub fn is_synced(&self) -> bool {
                $(self.$field.is_synced())&&+ && $(self.$other.is_synced())&&+
            }

            pub fn snapshot(&self) -> Option<ClusterSnapshot> {
                self.is_synced().then_some(())?;
                Some(ClusterSnapshot { $($field: self.$field.snapshot()?,)+ tcp_fault: self.tcp_routes.excuse() })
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
    services: Service, Backends;
    slices: EndpointSlice, Backends;
    namespaces: Namespace, Backends;
    ingresses: KubeIngress, Ingresses;
    listener_policies: ListenerPolicy, Policies;
    route_policies: RoutePolicy, Policies;
    backend_policies: BackendPolicy, Policies;
    routes: KubeRoute, Domains;
    domains: KubeDomain, Domains;
    // These wait for other kinds, whose trouble is the one to report.
    tcp_routes: TcpRoute, TcpRoutes;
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
        let mode = (purpose == Purpose::Domains).then_some(settings.domains);
        if mode == Some(DomainsMode::Off) || (purpose == Purpose::Ingresses && settings.ingresses.is_none()) {
            return cache.replace(KubeObjects::new(), &self.changes);
        }
        let is_optional = match purpose {
            Purpose::Backends | Purpose::Ingresses => false,
            // Without Ingresses, a cluster that lacks Gateway API has nothing to serve.
            Purpose::Gateways => settings.ingresses.is_some(),
            Purpose::Policies => true,
            Purpose::TcpRoutes => return self.follow_tcp_routes(client).await,
            Purpose::Domains => settings.domains == DomainsMode::Auto,
        };
        let help = match mode {
            Some(_) => "Domains may enforce mTLS, so install their CRDs and RBAC, or pass `--domains off`",
            None => "install this kind's CRD, and snigate's RBAC for it",
        };
        // A Gateway, a policy or a Domain may hold a guard, so only the lack of its CRD excuses it. The server checks
        // rights first, and so a 403 doesn't tell whether there is one.
        let judge_refusal = || async {
            if !is_optional || !self.has_server_started(purpose, client).await {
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

    /// A TCPRoute guards no name, so neither a missing CRD nor a missing right holds up the other kinds.
    async fn follow_tcp_routes(&self, client: &Client) {
        // Once the server has listed these kinds it has started, and its first refusal can be believed.
        let has_started = || self.has_kinds_for(Purpose::Gateways) && self.has_kinds_for(Purpose::Backends);
        let _ = self.changes.wanted.subscribe().wait_for(|()| has_started()).await;
        let judge_refusal = || async {
            ListOutcome::Excused(
                match tokio::time::timeout(PROBE_DEADLINE, is_defined::<TcpRoute>(client)).await {
                    Ok(Ok(true)) => {
                        "the gateway may not list TCPRoutes: add `tcproutes` and `tcproutes/status` to its ClusterRole"
                    }
                    Ok(Ok(false)) => "the cluster lacks the TCPRoute CRD: install it from Gateway API",
                    _ => {
                        "TCPRoutes can't be listed: install their CRD, and add them to the gateway's ClusterRole"
                    }
                },
            )
        };
        let help = "install this kind's CRD, and snigate's RBAC for it";
        self.tcp_routes.follow(client, &self.changes, help, judge_refusal).await;
    }

    /// A server that is starting refuses every kind, and then for a moment those of CRDs, which discovery lacks too.
    /// Gateway API's kinds show that it is past that. For those kinds themselves, the server has to say so.
    async fn has_server_started(&self, purpose: Purpose, client: &Client) -> bool {
        let shows_crds = match purpose {
            Purpose::Gateways => within(PROBE_DEADLINE, ask_readiness(client)).await.is_ok(),
            _ => self.has_kinds_for(Purpose::Gateways),
        };
        shows_crds && self.has_kinds_for(Purpose::Backends) && probe(client).await.is_ok()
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

async fn probe(client: &Client) -> io::Result<()> {
    let namespaces = Api::<DynamicObject>::all_with(client.clone(), &Namespace::resource("v1"));
    let params = ListParams::default().limit(1);
    let list = async { namespaces.list(&params).await.map_err(api_error) };
    within(PROBE_DEADLINE, list).await.map(drop)
}

/// Fails unless the server is ready. Asking needs no right.
async fn ask_readiness(client: &Client) -> io::Result<()> {
    let request = hyper::Request::get("/readyz").body(Vec::new()).map_err(io::Error::other)?;
    client.request_text(request).await.map(drop).map_err(api_error)
}

pub fn api_error(error: kube::Error) -> io::Error {
    io::Error::other(with_causes(&error))
}

/// Whether the server has the kind's CRD, in any version. Discovery needs no right.
async fn is_defined<K: KubeKind>(client: &Client) -> kube::Result<bool> {
    let groups = client.list_api_groups().await?.groups;
    for version in groups.into_iter().filter(|it| it.name == K::GROUP).flat_map(|it| it.versions) {
        let served = client.list_api_group_resources(&version.group_version).await?;
        if served.resources.iter().any(|resource| resource.name == K::PLURAL) {
            return Ok(true);
        }
    }
    Ok(false)
}
