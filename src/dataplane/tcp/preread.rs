//! The wait for a whole hello, or for whatever else the ingress takes, under one deadline.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::relay::{Peer, Received};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::{Ending, or_end};
use crate::model::address::ListenAddr;
use crate::protocol::http::Request;
use crate::protocol::{FirstFlight, Hello, HelloError, Part, Protocol};
use crate::telemetry::{Outcome, Party};

#[derive(Serialize, Deserialize)]
pub struct Preread {
    /// The address of the listener that it came from.
    pub listener: ListenAddr,
    pub flight: FirstFlight,
    /// Its PROXY header named no client, and nothing has followed. It is a balancer's probe, unless something does.
    is_probe: bool,
}

/// What a client began with.
pub enum Opening {
    Hello(Hello),
    Request(Request),
    /// Nothing, for as long as `afterSilence` says.
    Silence,
    Unreadable(HelloError),
}

impl Preread {
    pub fn new(listener: ListenAddr, info: &ConnectionInfo) -> Self {
        let flight = match info.protocol {
            Protocol::Http => FirstFlight::http(info.is_from_proxy()),
            _ => FirstFlight::new(info.is_from_proxy(), info.ingress.settings.postgres),
        };
        Self { listener, flight, is_probe: false }
    }

    /// For a first flight that was routed, and has to be routed again.
    pub fn again(listener: ListenAddr, flight: FirstFlight) -> Self {
        Self { listener, flight, is_probe: false }
    }

    /// A copy whose readers start again.
    pub fn restarted(&self) -> Self {
        Self { flight: self.flight.restarted(), ..*self }
    }

    /// Whether the client is yet to be named by its proxy.
    pub fn is_anonymous(&self) -> bool {
        self.is_probe || self.flight.awaits_proxy_header()
    }

    /// Gives the opening once it is whole.
    pub fn read(
        &mut self,
        client: &mut Peer,
        info: &mut ConnectionInfo,
        buffer: &mut [u8],
        now: Instant,
    ) -> ControlFlow<Ending, Option<Opening>> {
        loop {
            if self.is_probe && !self.flight.is_silent() {
                self.is_probe = false;
                or_end(info.identify(None, now))?;
            }
            match self.flight.next_part() {
                Ok(Some(Part::Hello(hello))) => return Continue(Some(Opening::Hello(hello))),
                Ok(Some(Part::Request(request))) => return Continue(Some(Opening::Request(request))),
                Ok(Some(Part::ProxyHeader(None))) => self.is_probe = true,
                Ok(Some(Part::ProxyHeader(addresses))) => or_end(info.identify(addresses, now))?,
                // A failure to send shows in the next read.
                Ok(Some(Part::Answer(answer))) => drop(client.send(answer, false)),
                Ok(None) => match client.recv(buffer) {
                    Received::Bytes(len) => self.flight.push(&buffer[..len]),
                    Received::Nothing if now < self.deadline(info) => return Continue(None),
                    Received::Nothing if self.silence_ends(info).is_some() => {
                        return Continue(Some(Opening::Silence));
                    }
                    Received::Nothing => {
                        return Break(Ending::refused(
                            Outcome::HelloTimeout,
                            "no whole hello came within helloTimeout",
                        ));
                    }
                    Received::Fin | Received::Reset => {
                        let ending = self.flight.cut_short().map_or(Outcome::NoHello.into(), Ending::from);
                        return Break(ending.by(Party::Client));
                    }
                },
                // These may be the first of an SSL 2 hello or a PROXY header, which `nonTls` must not get.
                Err(error @ HelloError::NotTls) if self.flight.is_other_protocol().is_none() => {
                    match client.recv(buffer) {
                        Received::Bytes(len) => self.flight.push(&buffer[..len]),
                        Received::Nothing if now < self.deadline(info) => return Continue(None),
                        _ => return Break(error.into()),
                    }
                }
                Err(error @ HelloError::BadProxyHeader(_)) => return Break(error.into()),
                Err(error) => return Continue(Some(Opening::Unreadable(error))),
            }
        }
    }

    pub fn deadline(&self, info: &ConnectionInfo) -> Instant {
        self.silence_ends(info).unwrap_or(info.accepted + info.ingress.settings.hello_timeout)
    }

    pub fn is_probe(&self) -> bool {
        self.is_probe
    }

    /// For a proxy's connection that is refused as it comes: reads what is there, to see whether it is only a probe.
    pub fn look_for_probe(&mut self, client: &mut Peer, buffer: &mut [u8]) {
        if let Received::Bytes(len) = client.recv(buffer) {
            self.flight.push(&buffer[..len]);
            self.is_probe =
                self.flight.next_part() == Ok(Some(Part::ProxyHeader(None))) && self.flight.is_silent();
        }
    }

    /// When it goes to `nonTls`, unless it speaks first.
    fn silence_ends(&self, info: &ConnectionInfo) -> Option<Instant> {
        let silence = info.ingress.settings.after_silence?;
        (info.protocol == Protocol::Tls && self.flight.is_silent() && !self.is_probe)
            .then(|| info.accepted + silence)
    }
}
