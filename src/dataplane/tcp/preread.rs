//! The wait for a whole hello, or for whatever else the ingress takes, under one deadline.

use std::time::Instant;

use super::cancel::PostgresSession;
use super::context::{TcpContext, TcpStep};
use super::relay::{Received, RelaySocket};
use crate::admission::Refusal;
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
    /// A limit of the ingress has refused the connection. It is read on only to see whether it is a PostgreSQL cancel
    /// request, since a client whose sessions use up its limit must still be able to cancel in them.
    pub refusal: Option<Refusal>,
}

/// What a client began with.
pub enum Opening {
    Tls(Hello),
    Http(Request),
    Other(OtherProtocol),
    /// Its ingress forwards, so nothing of its own is awaited.
    Unread,
    Invalid(HelloError),
}

impl Preread {
    pub fn new(listener: ListenAddr, info: &ConnectionInfo) -> Self {
        let flight = match info.protocol {
            Protocol::Http => FirstFlight::http(info.is_from_proxy()),
            _ => FirstFlight::new(info.is_from_proxy(), info.ingress.settings.postgres),
        };
        Self { listener, flight, is_probe: false, refusal: None }
    }

    /// Gives the opening once it is whole. `wants_more` says whether bytes that aren't TLS are too few to be routed by.
    pub fn read(
        &mut self,
        client: &mut RelaySocket,
        info: &mut ConnectionInfo,
        wants_more: impl Fn(&ConnectionInfo, &[u8]) -> bool,
        cx: &mut TcpContext<'_>,
    ) -> TcpStep<Option<Opening>> {
        loop {
            if let Some(refusal) = self.refusal {
                return self.read_cancel(client, info, cx).ok_or(refusal.into());
            }
            if self.is_probe && !self.flight.is_silent() {
                self.is_probe = false;
                info.identify(None, cx.now)?;
            }
            if info.ingress.settings.forwards && self.flight.is_past_proxy_header() && !self.is_probe {
                return Ok(Some(Opening::Unread));
            }
            let mut part = self.flight.next_part();
            // If no more comes, the client is routed by what it has sent.
            let mut undecided = None;
            if let Ok(Some(Part::Other(other @ (OtherProtocol::Unknown | OtherProtocol::PlainPostgres)))) =
                part
                && wants_more(info, self.flight.bytes())
            {
                undecided = Some(Opening::Other(other));
                part = Ok(None);
            }
            match part {
                Ok(Some(Part::Hello(hello))) => return Ok(Some(Opening::Tls(hello))),
                Ok(Some(Part::Request(request))) => return Ok(Some(Opening::Http(request))),
                Ok(Some(Part::Other(other))) => return Ok(Some(Opening::Other(other))),
                Ok(Some(Part::ProxyHeader(None))) => self.is_probe = true,
                Ok(Some(Part::ProxyHeader(addresses))) => {
                    info.identify(addresses, cx.now).or_else(|refusal| self.defer(refusal, info))?;
                }
                // A failure to send shows in the next read.
                Ok(Some(Part::Answer(answer))) => drop(client.send(answer, false)),
                Ok(None) => match client.recv(&mut cx.scratch.buffer) {
                    Received::Bytes(len) => self.flight.push(&cx.scratch.buffer[..len]),
                    Received::Nothing if cx.now < self.deadline(info) => return Ok(None),
                    Received::Nothing if self.silence_ends(info).is_some() => {
                        return Ok(Some(Opening::Other(OtherProtocol::Silent)));
                    }
                    Received::Nothing | Received::Fin if undecided.is_some() => return Ok(undecided),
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

    /// Takes a refusal at the accept, and gives it back unless the connection is to be read all the same.
    /// What a proxy has sent so far shows whose the connection is, or that it is only a probe.
    pub fn on_refusal(
        &mut self,
        refusal: Refusal,
        client: &mut RelaySocket,
        info: &mut ConnectionInfo,
        buffer: &mut [u8],
    ) -> Result<(), Refusal> {
        if info.is_from_proxy() {
            let Received::Bytes(len) = client.recv(buffer) else { return Err(refusal) };
            self.flight.push(&buffer[..len]);
            let Ok(Some(Part::ProxyHeader(addresses))) = self.flight.next_part() else { return Err(refusal) };
            self.is_probe = addresses.is_none() && self.flight.is_silent();
            info.take_addresses(addresses.ok_or(refusal)?);
        }
        self.defer(refusal, info)
    }

    fn defer(&mut self, refusal: Refusal, info: &ConnectionInfo) -> Result<(), Refusal> {
        let is_limit = refusal.outcome() == Outcome::OverLimit && refusal != Refusal::FileLimit;
        self.refusal =
            (is_limit && !info.ingress.settings.forwards && PostgresSession::has_any(info.client.ip()))
                .then_some(refusal);
        self.refusal.map(drop).ok_or(refusal)
    }

    /// Gives a cancel request once it is whole. `None` if the refusal stands.
    fn read_cancel(
        &mut self,
        client: &mut RelaySocket,
        info: &ConnectionInfo,
        cx: &mut TcpContext<'_>,
    ) -> Option<Option<Opening>> {
        loop {
            match self.flight.next_part().ok()? {
                Some(Part::Other(cancel @ OtherProtocol::PostgresCancel { .. })) => {
                    return Some(Some(Opening::Other(cancel)));
                }
                None if self.flight.is_silent() || self.flight.may_be_cancel() => {}
                _ => return None,
            }
            match client.recv(&mut cx.scratch.buffer) {
                Received::Bytes(len) => self.flight.push(&cx.scratch.buffer[..len]),
                // A connection without a permit counts against no limit, so it can't be left to wait.
                Received::Nothing if info.has_permit() && cx.now < self.deadline(info) => return Some(None),
                _ => return None,
            }
        }
    }

    /// When a client that has said nothing is taken to speak another protocol.
    fn silence_ends(&self, info: &ConnectionInfo) -> Option<Instant> {
        let silence = info.ingress.settings.after_silence(info.client.ip())?;
        (self.flight.may_be_another_protocol() && self.flight.is_silent() && !self.is_probe)
            .then(|| info.accepted + silence)
    }
}
