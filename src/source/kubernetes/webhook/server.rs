//! Answers the API server's AdmissionReviews over HTTPS.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::certificate;
use super::injection::{self, DOMAIN_LABEL};
use crate::net::{Acceptor, BindError, bind};
use crate::source::kubernetes::link::Link;

/// Far more than the API server opens at once.
const MAX_CONNECTIONS: usize = 64;
/// A review of an update holds two objects, each of which etcd bounds.
const MAX_BODY_BYTES: usize = 4 << 20;
/// For a whole exchange; each connection carries one.
const DEADLINE: Duration = Duration::from_secs(10);

/// Does nothing without `--webhook-listen`.
pub fn start(link: &Link) -> Result<(), BindError> {
    let Some(settings) = &link.settings.webhook else { return Ok(()) };
    let _inside = link.runtime.enter();
    let listener = bind::listener(settings.listen)?;
    let (signed, config) = watch::channel(None);
    tokio::spawn(certificate::keep_signed(link.clone(), settings.name.clone(), signed));
    tokio::spawn(certificate::keep_trusted(link.clone(), settings.name.clone()));
    tokio::spawn(serve(listener, config, link.clone(), settings.image.as_str().into()));
    tracing::info!(address = %settings.listen, "admitting Pods");
    Ok(())
}

async fn serve(
    listener: TcpListener,
    config: watch::Receiver<Option<Arc<ServerConfig>>>,
    link: Link,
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
    Acceptor::new("webhook", MAX_CONNECTIONS)
        .run(|| listener.accept(), std::future::pending::<()>(), handle)
        .await;
}

async fn answer(
    request: hyper::Request<Incoming>,
    link: &Link,
    image: &str,
) -> Result<hyper::Response<Full<Bytes>>, Box<dyn Error + Send + Sync>> {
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
    Ok(hyper::Response::builder().header(CONTENT_TYPE, "application/json").body(review.to_string().into())?)
}

fn judge(request: &Value, link: &Link, image: &str) -> Result<Option<Value>, String> {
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
    let domain = link
        .cluster
        .domains
        .get(&(request["namespace"].as_str().unwrap_or_default().to_owned(), name.to_owned()));
    injection::patch(&request["object"], name, domain.as_deref(), image).map(Some)
}
