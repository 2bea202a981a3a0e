//! Chooses the one replica that writes. It trusts no other machine's clock.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::model::with_causes;
use crate::source::{ClusterSettings, DEFAULT_CONTROLLER};
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

/// Other replicas wait this long for a silent holder, as client-go's do.
const DURATION: Duration = Duration::from_secs(15);
/// A holder stops writing this long after its last renewal, well before another can take over.
const TENURE: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api<api::Lease>,
    /// The installation's name, which is also the start of that of its records.
    pub name: String,
    identity: String,
    /// The other replica that held the Lease when it was last read.
    holder: Mutex<Option<String>>,
    held_until: Mutex<Option<Instant>>,
    /// Whether the Lease has been given up for good. The lock is held through each write of the Lease.
    resigned: tokio::sync::Mutex<bool>,
}

impl Lease {
    pub fn new(client: Client, settings: &ClusterSettings) -> Self {
        let ClusterSettings { controller, classes, namespace, .. } = settings;
        let plain_controller = controller.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        Self {
            api: Api::namespaced(client, namespace),
            // The chart makes the same name.
            name: match classes.iter().min() {
                Some(class) => format!("snigate-{class}"),
                None if controller == DEFAULT_CONTROLLER => "snigate".to_owned(),
                None => format!("snigate-{plain_controller}"),
            },
            identity: format!("{host}_{:08x}", rand::random::<u32>()),
            holder: Mutex::default(),
            held_until: Mutex::default(),
            resigned: false.into(),
        }
    }

    pub fn is_held(&self) -> bool {
        locked(&self.held_until).is_some_and(|until| Instant::now() < until)
    }

    pub fn holder(&self) -> Option<String> {
        if self.is_held() { Some(self.identity.clone()) } else { locked(&self.holder).clone() }
    }

    /// Calls `elected` each time that this replica becomes the holder.
    pub async fn contend(&self, elected: impl Fn()) {
        // The version last seen, and since when.
        let mut seen = (None, Instant::now());
        loop {
            let resigned = self.resigned.lock().await;
            if *resigned {
                return;
            }
            let started = Instant::now();
            let taken = tokio::time::timeout(TENURE / 2, self.take(&mut seen)).await;
            let was_held = self.is_held();
            match taken {
                Ok(Ok(held)) => *locked(&self.held_until) = held.then_some(started + TENURE),
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => throttled!(warn, error = with_causes(&error), "can't use the Lease"),
                Err(_) => throttled!(warn, "the API server doesn't answer about the Lease"),
            }
            drop(resigned);
            if self.is_held() && !was_held {
                tracing::info!(identity = self.identity, "this replica now writes status and certificates");
                elected();
            }
            tokio::time::sleep(RENEWAL).await;
        }
    }

    /// Hands the Lease on at once, so that the others needn't wait it out.
    pub async fn resign(&self) {
        let release = async {
            *self.resigned.lock().await = true;
            locked(&self.held_until).take()?;
            let mut lease = self.api.get(&self.name).await.ok()?;
            lease.spec.as_mut()?.holder_identity.take().filter(|holder| *holder == self.identity)?;
            self.api.replace(&self.name, &PostParams::default(), &lease).await.ok()
        };
        let _ = tokio::time::timeout(RENEWAL, release).await;
    }

    async fn take(&self, seen: &mut (Option<String>, Instant)) -> kube::Result<bool> {
        let existing = self.api.get_opt(&self.name).await?;
        let is_new = existing.is_none();
        let mut lease = existing.unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        if seen.0 != lease.metadata.resource_version {
            *seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let spec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(k8s_openapi::jiff::Timestamp::now()));
        let holder = spec.holder_identity.replace(self.identity.clone()).filter(|holder| !holder.is_empty());
        *locked(&self.holder) = holder.clone().filter(|holder| *holder != self.identity);
        if holder.as_ref() != Some(&self.identity) {
            if holder.is_some() && seen.1.elapsed() < DURATION {
                return Ok(false);
            }
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        let params = PostParams::default();
        match is_new {
            true => self.api.create(&params, &lease).await?,
            false => self.api.replace(&self.name, &params, &lease).await?,
        };
        Ok(true)
    }
}
