//! Answers the API server's AdmissionReviews over HTTPS, so that Pods labelled with a Domain get the sidecar.

mod annotations;
mod injection;
mod probes;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::Api;
use kube::api::PostParams;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use self::injection::DOMAIN_LABEL;
use super::cluster::ClusterLink;
use super::objects::object_key;
use super::secrets::Secrets;
use crate::domain::issuer::builtin;
use crate::domain::store::{Store, StoreKey};
use crate::model::with_causes;
use crate::net::tls::server_config;
use crate::net::{Acceptor, BindError, bind};
use crate::sys::task::blocking;
use crate::telemetry::log::throttled;

/// Far more than the API server opens at once.
const MAX_CONNECTIONS: usize = 64;
/// A review of an update holds two objects, each of which etcd bounds.
const MAX_BODY_BYTES: usize = 4 << 20;
/// For a whole exchange; each connection carries one.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long the webhook's certificate is valid.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const RENEWAL: Duration = Duration::from_secs(24 * 3600);
const POLL: Duration = Duration::from_millis(500);
/// An upgrade of the chart may take the CA out of the configuration.
const TRUST_POLL: Duration = Duration::from_secs(5);

type WebhookResult<T> = Result<T, Box<dyn Error + Send + Sync>>;
/// `None` until the first certificate is signed.
type SignedConfig = Option<Arc<ServerConfig>>;

/// Does nothing without `--webhook-listen`.
pub fn start(link: &ClusterLink) -> Result<(), BindError> {
    let Some(settings) = &link.settings.webhook else { return Ok(()) };
    let _inside = link.runtime.enter();
    let listener = bind::listener(settings.listen)?;
    let (signed, config) = watch::channel(None);
    tokio::spawn(keep_signed(link.clone(), settings.name.clone(), signed));
    tokio::spawn(keep_trusted(link.clone(), settings.name.clone()));
    tokio::spawn(serve(listener, config, link.clone(), settings.image.as_str().into()));
    tracing::info!(address = %settings.listen, "admitting Pods");
    Ok(())
}

async fn serve(
    listener: TcpListener,
    config: watch::Receiver<SignedConfig>,
    link: ClusterLink,
    image: Arc<str>,
) {
    let handle = |(stream, _), evictable| {
        let mut config = config.clone();
        let link = link.clone();
        let image = image.clone();
        let exchange = async move {
            let config = config.wait_for(Option::is_some).await.ok()?.clone()?;
            let stream = TlsAcceptor::from(config).accept(stream).await.ok()?;
            let service = service_fn(|request| answer(request, &link, &image));
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service).await.ok()
        };
        async move {
            let _evictable = evictable;
            let _ = tokio::time::timeout(DEADLINE, exchange).await;
        }
    };
    let acceptor = Acceptor::new("webhook", MAX_CONNECTIONS);
    acceptor.run(|| listener.accept(), std::future::pending::<()>(), handle).await;
}

async fn answer(
    request: Request<Incoming>,
    link: &ClusterLink,
    image: &str,
) -> WebhookResult<Response<Full<Bytes>>> {
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await?.to_bytes();
    let request = &serde_json::from_slice::<Value>(&body)?["request"];
    let mut response = match judge(request, link, image) {
        Ok(None) => json!({"allowed": true}),
        Ok(Some(patch)) => {
            json!({"allowed": true, "patchType": "JSONPatch", "patch": data_encoding::BASE64.encode(patch.to_string().as_bytes())})
        }
        Err(message) => json!({"allowed": false, "status": {"code": 403, "message": message}}),
    };
    response["uid"] = request["uid"].clone();
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Ok(Response::builder().header(CONTENT_TYPE, "application/json").body(review.to_string().into())?)
}

fn judge(request: &Value, link: &ClusterLink, image: &str) -> Result<Option<Value>, String> {
    let label = |pod: &str| request[pod]["metadata"]["labels"][DOMAIN_LABEL].as_str();
    let Some(name) = label("object").filter(|name| Some(*name) != label("oldObject")) else {
        return Ok(None);
    };
    if request["operation"] != "CREATE" {
        return Err(format!(
            "a Pod that exists can't get a sidecar, so {DOMAIN_LABEL} belongs in its template"
        ));
    }
    if !link.cluster.domains.is_synced() {
        return Err("the gateway hasn't listed the Domains yet".to_owned());
    }
    let namespace = request["namespace"].as_str().unwrap_or_default();
    let domain = link.cluster.domains.get(&object_key(namespace, name));
    injection::patch(&request["object"], name, domain.as_deref(), image)
}

/// Each replica signs its certificate for itself, with the built-in CA.
async fn keep_signed(link: ClusterLink, name: String, current: watch::Sender<SignedConfig>) {
    let secrets = Secrets(link.clone());
    let host = format!("{name}.{}.svc", link.settings.namespace);
    let sign = || builtin::open(&secrets)?.map(|ca| server_config(&ca, &host, LIFETIME)).transpose();
    let mut signed = None;
    loop {
        let period = Timestamp::now().as_second() / RENEWAL.as_secs() as i64;
        let wanted = Some((secrets.stamp(&StoreKey::Authority), period));
        if signed != wanted {
            match sign() {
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
async fn keep_trusted(link: ClusterLink, name: String) {
    loop {
        if !link.lease.is_held() {
            tokio::time::sleep(POLL).await;
            continue;
        }
        let published = tokio::time::timeout(3 * TRUST_POLL, publish(&link, &name)).await;
        if let Err(error) = published.unwrap_or_else(|late| Err(late.into())) {
            let error = with_causes(&*error);
            throttled!(warn, name, error, "can't give the webhook's CA to the API server");
        }
        tokio::time::sleep(TRUST_POLL).await;
    }
}

async fn publish(link: &ClusterLink, name: &str) -> WebhookResult<()> {
    let secrets = Secrets(link.clone());
    let bundle = Some(ByteString(blocking(move || builtin::open_or_create(&secrets)).await?.pem.into()));
    let api = Api::<MutatingWebhookConfiguration>::all(link.client.clone());
    let mut configuration = api.get(name).await?;
    let mut is_changed = false;
    for hook in configuration.webhooks.iter_mut().flatten() {
        is_changed |= std::mem::replace(&mut hook.client_config.ca_bundle, bundle.clone()) != bundle;
    }
    if is_changed {
        api.replace(name, &PostParams::default(), &configuration).await?;
    }
    Ok(())
}
