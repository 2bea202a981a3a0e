//! Connects to a rule's backends, one endpoint after another, without blocking.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::endpoint::Lease;
use super::selection::{Selection, Share};
use crate::relay::Peer;
use crate::sys;
use crate::telemetry::ConnectResult;
use crate::telemetry::log::throttled;
use crate::text::Shown;

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// How soon to look again for a first DNS answer or a free descriptor.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub enum DialError {
    NoEndpoint,
    Unreachable,
}

impl DialError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoEndpoint => "the backend has no endpoint to dial",
            Self::Unreachable => "no endpoint could be reached",
        }
    }
}

pub struct Connected {
    pub peer: Peer,
    pub endpoint: Lease,
    /// How much of the first flight went with the connect, and what is left of it.
    pub sent: usize,
    pub unsent: Bytes,
}

pub struct Dial {
    selection: Selection,
    first_flight: Bytes,
    attempt: Option<Attempt>,
    attempts: u32,
    started: Instant,
    give_up_at: Instant,
    deadline: Instant,
}

struct Attempt {
    peer: Peer,
    endpoint: Lease,
    started: Instant,
}

impl Dial {
    /// Every later call takes the same `shares`.
    pub fn new(shares: &[Share], first_flight: Bytes, now: Instant) -> Result<Self, DialError> {
        let selection = Selection::new(shares).ok_or(DialError::NoEndpoint)?;
        let give_up_at = now + selection.pool(shares).spec.backend.connect_timeout * TIMEOUTS_IN_ALL;
        Ok(Self {
            selection,
            first_flight,
            attempt: None,
            attempts: 0,
            started: now,
            give_up_at,
            deadline: now,
        })
    }

    /// The socket of the attempt under way.
    pub fn peer(&mut self) -> Option<&mut Peer> {
        self.attempt.as_mut().map(|attempt| &mut attempt.peer)
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// `None` until the socket is ready or the deadline comes.
    pub fn advance(&mut self, shares: &[Share], now: Instant) -> Result<Option<Connected>, DialError> {
        loop {
            let Some(mut attempt) = self.attempt.take() else {
                if !self.start_attempt(shares, now)? {
                    self.deadline = now + PAUSE;
                    return Ok(None);
                }
                continue;
            };
            // A send is the cheapest way to learn how the connect went, and on a near backend it works at once.
            match attempt.peer.send(&self.first_flight, false) {
                Ok(0) if now < self.deadline => {
                    self.attempt = Some(attempt);
                    return Ok(None);
                }
                Ok(0) => self.fail(&attempt.endpoint, &io::ErrorKind::TimedOut.into()),
                Err(error) => self.fail(&attempt.endpoint, &error),
                Ok(sent) => {
                    let Attempt { peer, endpoint, started } = attempt;
                    endpoint.backend.add_connect(ConnectResult::Ok, started.elapsed());
                    let unsent = if sent < self.first_flight.len() {
                        self.first_flight.split_off(sent)
                    } else {
                        Bytes::new()
                    };
                    return Ok(Some(Connected { peer, endpoint, sent, unsent }));
                }
            }
        }
    }

    /// False if it has to wait first.
    fn start_attempt(&mut self, shares: &[Share], now: Instant) -> Result<bool, DialError> {
        let failure = if self.attempts == 0 { DialError::NoEndpoint } else { DialError::Unreachable };
        if now >= self.give_up_at {
            return Err(failure);
        }
        let pool = self.selection.pool(shares);
        let resolving =
            pool.members.load().resolving && now < self.started + pool.spec.backend.connect_timeout;
        let endpoint = match self.selection.next_in_pool(shares) {
            Some(endpoint) => endpoint,
            None if resolving => return Ok(false),
            None => self.selection.next_elsewhere(shares).ok_or(failure)?,
        };
        let endpoint = Lease::new(endpoint);
        let started = Instant::now();
        match connect(endpoint.addr) {
            Ok(peer) => self.attempt = Some(Attempt { peer, endpoint, started }),
            Err(error) if sys::is_shortage(&error) => {
                throttled!(warn, %error, "out of resources for a connection to a backend; waiting");
                return Ok(false);
            }
            Err(error) => self.fail(&endpoint, &error),
        }
        self.attempts += 1;
        self.deadline =
            self.give_up_at.min(started + self.selection.pool(shares).spec.backend.connect_timeout);
        Ok(true)
    }

    fn fail(&mut self, endpoint: &Lease, error: &io::Error) {
        let result = if error.kind() == io::ErrorKind::TimedOut {
            ConnectResult::Timeout
        } else {
            ConnectResult::Error
        };
        endpoint.backend.add_connect(result, Duration::ZERO);
        throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect");
        self.selection.exclude((**endpoint).clone());
    }
}

fn connect(addr: SocketAddr) -> io::Result<Peer> {
    let socket = sys::tcp_socket(addr)?;
    socket.set_tcp_nodelay(true)?;
    // Otherwise the kernel takes an urgent byte out of the stream.
    socket.set_out_of_band_inline(true)?;
    sys::delay_acks(&socket)?;
    match socket.connect(&addr.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(Peer::new(socket)),
    }
}
