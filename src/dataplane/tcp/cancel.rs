//! PostgreSQL's cancel request, which psql sends in plain text on a connection of its own.
//!
//! It names no host, so it goes to every endpoint that the same client address has a PostgreSQL connection to. It holds
//! a secret of the session to cancel, so the servers that don't have that session ignore it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::attempt::{Attempt, proxy_header};
use super::context::{Next, TcpStep};
use super::relay::{Received, RelaySocket};
use crate::admission;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::protocol::postgres;
use crate::sys::task::locked;
use crate::telemetry::Outcome;
use crate::upstream::connect::{self, ConnectOptions};
use crate::upstream::{Endpoint, RacePermit};

/// A server closes as soon as it has acted on the request.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// For each session. It is far more than a person or a driver's timeouts need.
const CANCELS_PER_SECOND: usize = 20;

/// Where one client's PostgreSQL connections lead, and how many lead there.
type SessionCounts = Vec<(SessionPath, usize)>;

/// All workers share it, since a request may come to any of them.
static SESSIONS: LazyLock<Mutex<HashMap<IpAddr, SessionCounts>>> = LazyLock::new(Mutex::default);

/// While this lives, its client's cancel requests go to its endpoint.
pub struct PostgresSession {
    client: IpAddr,
    path: SessionPath,
}

#[derive(Clone)]
struct SessionPath {
    ingress: Arc<str>,
    endpoint: Arc<Endpoint>,
}

impl PartialEq for SessionPath {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.endpoint, &other.endpoint) && self.ingress == other.ingress
    }
}

impl PostgresSession {
    /// `None` if the connection has no endpoint.
    pub fn open(info: &ConnectionInfo) -> Option<Box<Self>> {
        let endpoint = Arc::clone(info.endpoint.as_ref()?);
        let path = SessionPath { ingress: info.ingress.stats.name.clone(), endpoint };
        let mut sessions = locked(&SESSIONS);
        let endpoints = sessions.entry(info.client.ip()).or_default();
        match endpoints.iter_mut().find(|(known, _)| *known == path) {
            Some((_, count)) => *count += 1,
            None => endpoints.push((path.clone(), 1)),
        }
        Some(Box::new(Self { client: info.client.ip(), path }))
    }

    pub fn has_any(client: IpAddr) -> bool {
        locked(&SESSIONS).contains_key(&client)
    }

    /// Counts a cancel request. No rule's limit may refuse one, so each session allows a rate of its own.
    pub fn admits_cancel(client: IpAddr, now: Instant) -> bool {
        let sessions: usize =
            locked(&SESSIONS).get(&client).into_iter().flatten().map(|(_, count)| count).sum();
        let rate = sessions.saturating_mul(CANCELS_PER_SECOND).try_into().unwrap_or(u32::MAX);
        admission::is_within_rate(("cancel", client), rate, now)
    }

    pub fn endpoints_of(client: IpAddr) -> Vec<Arc<Endpoint>> {
        Self::endpoints_where(client, |_| true)
    }

    /// For a connection that `forward` has taken: the endpoints and the length of the cancel request that `bytes` hold.
    /// `None` if they hold none, or if the endpoint that any connection would get does as well. Only connections by the same
    /// ingress count, since the port says which database is meant.
    pub fn cancelled_by(bytes: &[u8], info: &ConnectionInfo) -> Option<(Vec<Arc<Endpoint>>, usize)> {
        let len = postgres::cancel_len(bytes)
            .filter(|len| bytes.len() == *len && info.ingress.settings.forwards)?;
        let endpoints =
            Self::endpoints_where(info.client.ip(), |path| path.ingress == info.ingress.stats.name);
        let is_dialled =
            |endpoint: &Arc<Endpoint>| info.endpoint.as_ref().is_some_and(|own| own.addr == endpoint.addr);
        (!endpoints.iter().all(is_dialled)).then_some((endpoints, len))
    }

    fn endpoints_where(client: IpAddr, is_wanted: impl Fn(&SessionPath) -> bool) -> Vec<Arc<Endpoint>> {
        let mut endpoints = Vec::new();
        for (path, _) in locked(&SESSIONS).get(&client).into_iter().flatten() {
            if is_wanted(path) && !endpoints.iter().any(|known| Arc::ptr_eq(known, &path.endpoint)) {
                endpoints.push(path.endpoint.clone());
            }
        }
        endpoints
    }
}

impl Drop for PostgresSession {
    fn drop(&mut self) {
        let mut sessions = locked(&SESSIONS);
        let Entry::Occupied(mut endpoints) = sessions.entry(self.client) else { return };
        endpoints.get_mut().retain_mut(|(path, count)| {
            *count -= usize::from(*path == self.path);
            *count > 0
        });
        if endpoints.get().is_empty() {
            endpoints.remove();
        }
    }
}

/// A request on its way. The client stays connected meanwhile: it takes the close to mean that the request has been
/// acted on, and that its next query is safe from it.
pub struct Cancel {
    pub request: Bytes,
    waiting: Vec<Arc<Endpoint>>,
    /// `permits` has one for each but the first.
    deliveries: Vec<Delivery>,
    permits: Vec<RacePermit>,
}

struct Delivery {
    endpoint: Arc<Endpoint>,
    attempt: Attempt,
    is_sent: bool,
    deadline: Instant,
}

impl Cancel {
    pub fn new(request: &[u8], endpoints: Vec<Arc<Endpoint>>) -> Box<Self> {
        let request = Bytes::copy_from_slice(request);
        Box::new(Self { request, waiting: endpoints, deliveries: Vec::new(), permits: Vec::new() })
    }

    pub fn advance(&mut self, client: &RelaySocket, info: &mut ConnectionInfo, now: Instant) -> TcpStep {
        loop {
            self.deliveries.retain_mut(|delivery| match delivery.advance(&self.request, now) {
                Ok(is_over) => !is_over,
                Err(error) => {
                    info.dials.note_failed_connect(&delivery.endpoint, &error);
                    false
                }
            });
            self.permits.truncate(self.deliveries.len().saturating_sub(1));
            let Some(endpoint) = self.next_endpoint() else { break };
            info.dials.note_attempt();
            match Delivery::start(endpoint.clone(), client, info, now) {
                Ok(delivery) => self.deliveries.push(delivery),
                Err(error) => info.dials.note_failed_connect(&endpoint, &error),
            }
        }
        match (self.deliveries.is_empty(), info.dials.failures().is_empty()) {
            (false, _) => Ok(Next::Wait),
            (true, true) => Err(Outcome::Closed.into()),
            (true, false) => {
                Err(Ending::refused(Outcome::ConnectFailed, "an endpoint didn't take the cancel request"))
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deliveries.iter().map(|delivery| delivery.deadline).min()
    }

    pub fn peers(&mut self) -> impl Iterator<Item = &mut RelaySocket> {
        self.deliveries.iter_mut().map(|delivery| &mut delivery.attempt.peer)
    }

    /// Deliveries run side by side, so that a dead endpoint delays no other, as far as descriptors can be spared.
    fn next_endpoint(&mut self) -> Option<Arc<Endpoint>> {
        let endpoint = self.waiting.last()?;
        if !self.deliveries.is_empty() {
            self.permits.push(endpoint.backend_state().race_permit()?);
        }
        self.waiting.pop()
    }
}

impl Delivery {
    fn start(
        endpoint: Arc<Endpoint>,
        client: &RelaySocket,
        info: &ConnectionInfo,
        now: Instant,
    ) -> std::io::Result<Self> {
        let settings = &endpoint.backend_state().settings;
        let options =
            ConnectOptions { source: settings.transparent.then(|| info.client.ip()), speaks_first: true };
        let socket = connect::start(&endpoint.addr, options, |_, _| ())?;
        let attempt = Attempt::new(socket, proxy_header(settings.proxy_protocol, client, info), false, None);
        Ok(Self { endpoint, attempt, is_sent: false, deadline: now + settings.connect_timeout })
    }

    /// Says whether it is over.
    fn advance(&mut self, request: &Bytes, now: Instant) -> std::io::Result<bool> {
        if !self.is_sent {
            // A new socket has room for all of it.
            if self.attempt.advance(request)?.is_none() {
                return if now < self.deadline {
                    Ok(false)
                } else {
                    Err(std::io::ErrorKind::TimedOut.into())
                };
            }
            self.is_sent = true;
            self.deadline = now + CLOSE_TIMEOUT;
        }
        Ok(now >= self.deadline || !matches!(self.attempt.peer.recv(&mut [0]), Received::Nothing))
    }
}
