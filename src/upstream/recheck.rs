//! Tries an endpoint in the background, for as long as it rests or is suspect, so that no client has to.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::backend::BackendState;
use super::endpoint::{Endpoint, Unanswered};
use super::probe;
use crate::model::{Address, Shown};
use crate::pki::tls;
use crate::protocol::Hello;
use crate::sys::task::within;
use crate::telemetry::log::throttled;

/// The pause between two tries starts at the first of these, and doubles with each failure up to the second.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(4);
/// What trying a hello costs, in plain connects. It may take several connections, and makes a key for each.
const HELLO_COST: u32 = 4;
/// How often a failing endpoint is sent a hello of the gateway's own, so that it needs no client to be seen to work.
const WATCH_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum RecheckError {
    #[error(transparent)]
    Connect(io::Error),
    #[error("it accepts connections, but doesn't answer a hello: {0}")]
    Hello(io::Error),
}

/// `unanswered` is a client's hello that the endpoint closed on.
pub fn start(endpoint: &Arc<Endpoint>, unanswered: Option<&Hello>) {
    if !endpoint.is_by_name
        && let Some(backend) = endpoint.suspect(unanswered)
    {
        backend.background.runtime.spawn(run(endpoint.clone()));
    }
}

/// Shows the endpoint as failing until it answers a hello.
pub fn watch(endpoint: &Arc<Endpoint>, unanswered: Unanswered) {
    if endpoint.is_by_name {
        return;
    }
    if !endpoint.is_failing() {
        let deployment_config = Shown(&endpoint.backend.name);
        let error = &unanswered.failure.error;
        throttled!(warn, %deployment_config, endpoint = %endpoint.addr, %error, "endpoint is failing");
    }
    if !endpoint.note_failing(unanswered) {
        return;
    }
    let endpoint = endpoint.clone();
    endpoint.backend_state().background.runtime.spawn(async move {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let Some(hello) = endpoint.watched_hello() else { return };
            start(&endpoint, Some(&hello));
        }
    });
}

async fn run(endpoint: Arc<Endpoint>) {
    let mut pause = PAUSES.start;
    // A connect that has only just failed isn't worth repeating at once.
    if !endpoint.is_resting() {
        try_once(&endpoint).await;
    }
    loop {
        // The pause comes after a success too, so that clients can't have the gateway try without a break.
        tokio::time::sleep(pause).await;
        if !endpoint.needs_recheck() {
            return;
        }
        pause = if endpoint.is_resting() { PAUSES.end.min(pause * 2) } else { PAUSES.start };
        try_once(&endpoint).await;
    }
}

async fn try_once(endpoint: &Endpoint) {
    let (backend, suspect) = endpoint.recheck_terms();
    let units = if suspect.is_some() { HELLO_COST } else { 1 };
    let _slot = backend.background.failing.acquire(&backend.settings.id, units).await;
    // The endpoint may have been removed during the wait.
    if endpoint.is_removed() {
        return;
    }
    let was_resting = endpoint.is_resting();
    let result = match suspect {
        Some(hello) => try_hellos(endpoint, &backend, hello).await,
        None => connect(&endpoint.addr, &backend, None).await.map(|_| endpoint.note_connected()),
    };
    match &result {
        Err(RecheckError::Connect(error)) if !endpoint.is_blameless_for(error) => {
            endpoint.note_connect_failure(error)
        }
        Err(error @ RecheckError::Hello(_)) => endpoint.note_own_hello_failure(error),
        _ => {}
    }
    let is_resting = endpoint.is_resting();
    let deployment_config = Shown(&endpoint.backend.name);
    let endpoint = &endpoint.addr;
    match (was_resting, is_resting, result) {
        (false, true, Err(error)) => {
            throttled!(warn, %deployment_config, %endpoint, %error, "endpoint is resting")
        }
        (true, false, _) => throttled!(info, %deployment_config, %endpoint, "endpoint is back"),
        _ => {}
    }
}

/// A client chose `unanswered`'s name and protocol, and the endpoint may be right to close on those. So it fails only if it
/// closes before it is sent anything, or on a hello that another endpoint of the backend answers. Anything else is noted here.
async fn try_hellos(
    endpoint: &Endpoint,
    backend: &BackendState,
    unanswered: Hello,
) -> Result<(), RecheckError> {
    let error = match try_hello(&endpoint.addr, backend, &unanswered).await {
        Err(error @ RecheckError::Hello(_)) => error,
        settled => return settled.map(|()| endpoint.note_answered()),
    };
    let mut stream = connect(&endpoint.addr, backend, Some(&unanswered)).await?;
    if let Ok(Ok(0) | Err(_)) = tokio::time::timeout(backend.race_delay(), stream.read(&mut [0])).await {
        return Err(error);
    }
    drop(stream);
    if let Some((hello, by)) = backend.answered_hello() {
        match try_hello(&endpoint.addr, backend, &hello).await {
            Err(RecheckError::Hello(_))
                if by == endpoint.addr || try_hello(&by, backend, &hello).await.is_err() => {}
            settled => return settled.map(|()| endpoint.note_answered()),
        }
    }
    endpoint.note_unproven();
    Ok(())
}

/// Sends a hello like this one, without PostgreSQL's preamble and then with it. One answer is enough.
async fn try_hello(addr: &Address, backend: &BackendState, like: &Hello) -> Result<(), RecheckError> {
    let mut first_error = None;
    for is_postgres in [false, true] {
        let mut stream = connect(addr, backend, Some(like)).await?;
        let exchange = async {
            if is_postgres {
                probe::ask_for_tls(&mut stream).await?;
            }
            stream.write_all(&own_hello(like)?).await?;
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
    first_error.map_or(Ok(()), |error| Err(RecheckError::Hello(error)))
}

async fn connect(
    addr: &Address,
    backend: &BackendState,
    hello: Option<&Hello>,
) -> Result<TcpStream, RecheckError> {
    let name = hello.and_then(|hello| hello.name.as_ref());
    let connect = probe::connect(addr, backend.settings.proxy_protocol, name);
    within(backend.settings.connect_timeout, connect).await.map_err(|error| {
        match probe::was_accepted(&error) && hello.is_some() {
            true => RecheckError::Hello(error),
            false => RecheckError::Connect(error),
        }
    })
}

/// A hello with the name and the ALPN ids of `like`. A name that rustls won't send is left out.
fn own_hello(like: &Hello) -> io::Result<Vec<u8>> {
    let mut config = tls::checking_client().map_err(io::Error::other)?;
    config.alpn_protocols = like.alpn.ids().map(Vec::from).collect();
    let name = like.name.as_ref().and_then(|name| name.to_string().try_into().ok());
    let name = name.unwrap_or(probe::LOOPBACK.ip().into());
    let mut client = rustls::ClientConnection::new(config.into(), name).map_err(io::Error::other)?;
    let mut bytes = Vec::new();
    client.write_tls(&mut bytes).map(|_| bytes)
}
