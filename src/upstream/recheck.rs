//! Tries an endpoint in the background, for as long as it rests or is in doubt, so that no client has to.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::backend::BackendState;
use super::endpoint::Endpoint;
use super::probe;
use crate::model::text::Shown;
use crate::pki::tls;
use crate::protocol::Hello;
use crate::telemetry::log::throttled;

/// Between two tries: the first of these, and twice as long after each failure.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(4);
/// In plain connects. It may take four connections, and makes a key for each.
const HELLO_COST: u32 = 4;

#[derive(Debug, thiserror::Error)]
enum TrialError {
    #[error(transparent)]
    Connect(io::Error),
    #[error("it accepts connections, but doesn't answer a hello: {0}")]
    Hello(io::Error),
}

/// `unanswered` is a client's hello that it closed on.
pub fn start(endpoint: &Arc<Endpoint>, unanswered: Option<&Hello>) {
    if let Some(backend) = endpoint.doubt(unanswered) {
        backend.background.runtime.spawn(run(endpoint.clone()));
    }
}

async fn run(endpoint: Arc<Endpoint>) {
    let mut pause = PAUSES.start;
    // A connect that has only just failed isn't worth repeating at once.
    let mut is_due = !endpoint.is_resting();
    loop {
        if is_due {
            try_once(&endpoint).await;
        }
        // The pause comes after a success too, so that clients can't have the gateway try without a break.
        tokio::time::sleep(pause).await;
        if !endpoint.stays_in_doubt() {
            return;
        }
        (is_due, pause) =
            (true, if endpoint.is_resting() { PAUSES.end.min(pause * 2) } else { PAUSES.start });
    }
}

async fn try_once(endpoint: &Endpoint) {
    let (backend, suspect) = endpoint.trial();
    let (id, units) = (&backend.settings.id, if suspect.is_some() { HELLO_COST } else { 1 });
    let _slot = backend.background.failing.acquire(id.scope().values(), id, units).await;
    // It may have been removed during the wait.
    if endpoint.pools.load(std::sync::atomic::Ordering::Relaxed) == 0 {
        return;
    }
    let was_resting = endpoint.is_resting();
    let result = match suspect {
        Some(hello) => try_hellos(endpoint, &backend, hello).await.map(|()| endpoint.note_answered()),
        None => connect(endpoint, &backend, None).await.map(|_| endpoint.note_connected()),
    };
    match &result {
        Err(TrialError::Connect(error)) if !endpoint.is_blameless_for(error) => {
            endpoint.note_connect_failure(error)
        }
        Err(error @ TrialError::Hello(_)) => endpoint.note_own_hello_failure(error),
        _ => {}
    }
    let deployment_config = Shown(&endpoint.backend.name);
    match (was_resting, endpoint.is_resting(), result) {
        (false, true, Err(error)) => {
            throttled!(warn, %deployment_config, endpoint = %endpoint.addr, %error, "endpoint is resting")
        }
        (true, false, _) => {
            throttled!(info, %deployment_config, endpoint = %endpoint.addr, "endpoint is back")
        }
        _ => {}
    }
}

/// The client chose its hello's name and protocol, and the endpoint may be right to close on those. So a hello that
/// the backend has answered is tried too, and each with and without PostgreSQL's preamble. One answer is enough.
async fn try_hellos(
    endpoint: &Endpoint,
    backend: &BackendState,
    unanswered: Hello,
) -> Result<(), TrialError> {
    let answered = backend.answered_hello().filter(|answered| *answered != unanswered);
    let mut first_error = None;
    for hello in answered.iter().chain([&unanswered]) {
        for is_postgres in [false, true] {
            let mut stream = connect(endpoint, backend, Some(hello)).await?;
            let exchange = async {
                if is_postgres {
                    probe::ask_for_tls(&mut stream).await?;
                }
                stream.write_all(&own_hello(hello, endpoint)?).await?;
                match stream.read(&mut [0]).await? {
                    0 => Err(io::Error::other("it closed the connection")),
                    _ => Ok(()),
                }
            };
            match within(backend.settings.connect_timeout, exchange).await {
                Ok(()) => return Ok(()),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
    }
    first_error.map_or(Ok(()), |error| Err(TrialError::Hello(error)))
}

async fn connect(
    endpoint: &Endpoint,
    backend: &BackendState,
    hello: Option<&Hello>,
) -> Result<tokio::net::TcpStream, TrialError> {
    let name = hello.and_then(|hello| hello.name.as_ref());
    let connect = probe::connect(endpoint.addr, backend.settings.proxy_protocol, name);
    within(backend.settings.connect_timeout, connect).await.map_err(|error| {
        match probe::was_accepted(&error) && hello.is_some() {
            true => TrialError::Hello(error),
            false => TrialError::Connect(error),
        }
    })
}

/// With the name and the ALPN ids of `like`. A name that rustls won't send is left out.
fn own_hello(like: &Hello, endpoint: &Endpoint) -> io::Result<Vec<u8>> {
    let mut config = tls::unverifying_client(Arc::default()).map_err(io::Error::other)?.with_no_client_auth();
    config.alpn_protocols = like.alpn.ids().map(Vec::from).collect();
    let name = like.name.as_ref().and_then(|name| name.to_string().try_into().ok());
    let mut client = rustls::ClientConnection::new(config.into(), name.unwrap_or(endpoint.addr.ip().into()))
        .map_err(io::Error::other)?;
    let mut bytes = Vec::new();
    client.write_tls(&mut bytes).map(|_| bytes)
}

async fn within<T>(timeout: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}
