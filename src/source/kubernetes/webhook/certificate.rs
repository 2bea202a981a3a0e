//! The webhook's certificate, which each replica signs for itself with the built-in CA, and the API server's trust in it.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::Api;
use kube::api::PostParams;
use rustls::ServerConfig;
use tokio::sync::watch;

use crate::domain::issuer::builtin;
use crate::domain::store::{Store, StoreKey};
use crate::model::text::with_causes;
use crate::net::tls::server_config;
use crate::source::kubernetes::link::Link;
use crate::source::kubernetes::secrets::Secrets;
use crate::sys::task::blocking;
use crate::telemetry::log::throttled;

const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const RENEWAL: Duration = Duration::from_secs(24 * 3600);
const POLL: Duration = Duration::from_millis(500);
/// An upgrade of the chart may take the CA out of the configuration.
const TRUST_POLL: Duration = Duration::from_secs(5);

type Failure = Box<dyn Error + Send + Sync>;

pub async fn keep_signed(link: Link, name: String, current: watch::Sender<Option<Arc<ServerConfig>>>) {
    let secrets = Secrets(link.clone());
    let host = format!("{name}.{}.svc", link.settings.namespace);
    let mut signed = None;
    loop {
        let wanted = Some((
            secrets.stamp(&StoreKey::Authority),
            Timestamp::now().as_second() / RENEWAL.as_secs() as i64,
        ));
        if signed != wanted {
            match builtin::open(&secrets)
                .map_err(Failure::from)
                .and_then(|found| found.map(|found| server_config(&found, &host, LIFETIME)).transpose())
            {
                Ok(None) => {}
                Ok(Some(config)) => {
                    current.send_replace(Some(Arc::new(config)));
                    signed = wanted;
                }
                Err(error) => {
                    throttled!(warn, %error, "can't make the webhook's certificate, so labelled Pods are refused")
                }
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

/// The Lease's holder makes the CA, and names it in the MutatingWebhookConfiguration.
pub async fn keep_trusted(link: Link, name: String) {
    loop {
        if !link.lease.is_held() {
            tokio::time::sleep(POLL).await;
            continue;
        }
        if let Err(error) = tokio::time::timeout(3 * TRUST_POLL, publish(&link, &name))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            throttled!(
                warn,
                name,
                error = with_causes(&*error),
                "can't give the webhook's CA to the API server"
            );
        }
        tokio::time::sleep(TRUST_POLL).await;
    }
}

async fn publish(link: &Link, name: &str) -> Result<(), Failure> {
    let secrets = Secrets(link.clone());
    let bundle = Some(ByteString(blocking(move || builtin::open_or_create(&secrets)).await?.pem.into()));
    let api = Api::<MutatingWebhookConfiguration>::all(link.client.clone());
    let mut configuration = api.get(name).await?;
    let hooks = configuration.webhooks.iter_mut().flatten();
    let changed = hooks
        .map(|hook| std::mem::replace(&mut hook.client_config.ca_bundle, bundle.clone()))
        .filter(|old| *old != bundle)
        .count();
    if changed > 0 {
        api.replace(name, &PostParams::default(), &configuration).await?;
    }
    Ok(())
}
