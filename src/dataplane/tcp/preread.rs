//! The wait for a whole hello, or for whatever else the ingress takes, under one deadline.

use std::time::Instant;

use super::context::{TcpContext, TcpStep};
use super::relay::{Received, RelaySocket};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::model::ListenAddr;
use crate::protocol::http::Request;
use crate::protocol::{FirstFlight, Hello, HelloError, OtherProtocol, Part, Protocol};
use crate::telemetry::{Outcome, Party};

pub struct Preread {
    /// The address of the listener that the connection came from.
    pub listener: ListenAddr,
    pub flight: FirstFlight,
    /// The PROXY header named no client, and nothing has followed. The connection is a balancer's probe, unless something does.
    pub is_probe: bool,
}

/// What a client began with.
pub enum Opening {
    Tls(Hello),
    Http(Request),
    Other(OtherProtocol),
    Invalid(HelloError),
}

impl Preread {
    pub fn new(listener: ListenAddr, info: &ConnectionInfo) -> Self {
        let flight = match info.protocol {
            Protocol::Http => FirstFlight::http(info.is_from_proxy()),
            _ => FirstFlight::new(info.is_from_proxy(), info.ingress.settings.postgres),
        };
        Self { listener, flight, is_probe: false }
    }

    /// Gives the opening once it is whole.
    pub fn read(
        &mut self,
        client: &mut RelaySocket,
        info: &mut ConnectionInfo,
        cx: &mut TcpContext<'_>,
    ) -> TcpStep<Option<Opening>> {
        loop {
            if self.is_probe && !self.flight.is_silent() {
                self.is_probe = false;
                info.identify(None, cx.now)?;
            }
            match self.flight.next_part() {
                Ok(Some(Part::Hello(hello))) => return Ok(Some(Opening::Tls(hello))),
                Ok(Some(Part::Request(request))) => return Ok(Some(Opening::Http(request))),
                Ok(Some(Part::Other(other))) => return Ok(Some(Opening::Other(other))),
                Ok(Some(Part::ProxyHeader(None))) => self.is_probe = true,
                Ok(Some(Part::ProxyHeader(addresses))) => info.identify(addresses, cx.now)?,
                // A failure to send shows in the next read.
                Ok(Some(Part::Answer(answer))) => drop(client.send(answer, false)),
                Ok(None) => match client.recv(&mut cx.scratch.buffer) {
                    Received::Bytes(len) => self.flight.push(&cx.scratch.buffer[..len]),
                    Received::Nothing if cx.now < self.deadline(info) => return Ok(None),
                    Received::Nothing if self.silence_ends(info).is_some() => {
                        return Ok(Some(Opening::Other(OtherProtocol::Silent)));
                    }
                    _ if self.flight.is_undetected() => return Err(HelloError::NotTls.into()),
                    Received::Nothing => {
                        let reason = "no whole hello came within helloTimeout";
                        return Err(Ending::refused(Outcome::HelloTimeout, reason));
                    }
                    Received::Fin | Received::Reset => {
                        let ending = self.flight.cut_short().map_or(Outcome::NoHello.into(), Ending::from);
                        return Err(ending.by(Party::Client));
                    }
                },
                // The client has no name yet, so no guard could judge it.
                Err(error @ HelloError::BadProxyHeader(_)) => return Err(error.into()),
                Err(error) => return Ok(Some(Opening::Invalid(error))),
            }
        }
    }

    pub fn deadline(&self, info: &ConnectionInfo) -> Instant {
        self.silence_ends(info).unwrap_or(info.accepted + info.ingress.settings.hello_timeout)
    }

    /// Reads what has come, to see whether a proxy's connection that is refused at its accept is only a probe.
    pub fn look_for_probe(&mut self, client: &mut RelaySocket, buffer: &mut [u8]) {
        if let Received::Bytes(len) = client.recv(buffer) {
            self.flight.push(&buffer[..len]);
            self.is_probe =
                self.flight.next_part() == Ok(Some(Part::ProxyHeader(None))) && self.flight.is_silent();
        }
    }

    /// When a client that has said nothing is taken to speak another protocol.
    fn silence_ends(&self, info: &ConnectionInfo) -> Option<Instant> {
        let silence = info.ingress.settings.after_silence?;
        (self.flight.may_be_another_protocol() && self.flight.is_silent() && !self.is_probe)
            .then(|| info.accepted + silence)
    }
}
