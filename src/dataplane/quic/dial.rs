//! Sends a first flight to one endpoint after another, until one answers.
//!
//! The client's address may be forged, so nothing that happens here makes an endpoint rest.

use std::io;
use std::net::IpAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use super::context::{Context, SessionEnd, SessionStep, or_refuse, refuse};
use super::handshake::HeldDatagrams;
use super::sockets::{BackendSocket, PathSockets};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::model::text::Shown;
use crate::route::Routed;
use crate::sys;
use crate::telemetry::log::throttled;
use crate::telemetry::{ConnectResult, Outcome};
use crate::upstream::{DialError, EndpointGuard, Failover, NextDial};

pub struct QuicDial {
    pub failover: Failover,
    /// The endpoint that has the flight, and since when.
    attempt: Option<(EndpointGuard, Instant)>,
    pub deadline: Instant,
}

impl QuicDial {
    pub fn new(routed: Routed, client: IpAddr, now: Instant) -> SessionStep<Box<Self>> {
        let failover = or_refuse(Failover::new(&routed.action.target, routed.allowlist, client, now))?;
        Continue(Box::new(Self { failover, attempt: None, deadline: now }))
    }

    /// The endpoint that has the flight.
    pub fn endpoint(&self) -> Option<&EndpointGuard> {
        self.attempt.as_ref().map(|(endpoint, _)| endpoint)
    }

    /// Sends `held` to the next endpoint, if one is known yet.
    pub fn try_next(
        &mut self,
        held: &HeldDatagrams,
        sockets: &mut PathSockets,
        info: &mut ConnectionInfo,
        cx: &Context<'_>,
    ) -> SessionStep {
        loop {
            self.demand_quic()?;
            let endpoint = match self.failover.next(cx.now) {
                NextDial::Try(endpoint) => EndpointGuard::new(endpoint),
                NextDial::Wait { until } => {
                    self.deadline = until;
                    return Continue(());
                }
                NextDial::GiveUp(error) => return Break(SessionEnd::refusal(error)),
            };
            self.demand_quic()?;
            info.dials.note_attempt();
            let settings = self.failover.settings();
            let deadline = self.failover.give_up_at().min(cx.now + settings.connect_timeout);
            let connected =
                BackendSocket::connect(&endpoint.addr, settings.transparent.then(|| info.client.ip()));
            self.attempt = Some((endpoint, cx.now));
            let error = match connected {
                Err(error) if sys::is_shortage(&error) => {
                    throttled!(warn, %error, "out of resources for a QUIC session");
                    return refuse(Outcome::OverLimit, "there is no socket for the session");
                }
                Err(error) => error,
                Ok(socket) => {
                    sockets.backend = Some(socket);
                    let sent = sockets.send_to_backend(&held.datagrams(), cx);
                    match sent.error {
                        _ if sent.was_refused => io::ErrorKind::ConnectionRefused.into(),
                        Some(error) if sent.bytes == 0 => error,
                        _ => {
                            self.deadline = deadline;
                            return Continue(());
                        }
                    }
                }
            };
            self.note_failure(&error, sockets, info);
        }
    }

    pub fn on_deadline(
        &mut self,
        held: &HeldDatagrams,
        sockets: &mut PathSockets,
        info: &mut ConnectionInfo,
        cx: &Context<'_>,
    ) -> SessionStep {
        let was_sent = self.attempt.is_some();
        self.note_failure(&io::Error::new(io::ErrorKind::TimedOut, "no answer over QUIC"), sockets, info);
        // The silent endpoint may have acted on early data, and another would do so again.
        if was_sent && held.may_have_early_data() {
            return Break(SessionEnd::refusal(DialError::Unreachable));
        }
        self.try_next(held, sockets, info, cx)
    }

    pub fn note_failure(&mut self, error: &io::Error, sockets: &mut PathSockets, info: &mut ConnectionInfo) {
        let Some((endpoint, _)) = self.attempt.take() else { return };
        sockets.backend = None;
        let result = match error.kind() {
            io::ErrorKind::TimedOut => ConnectResult::Timeout,
            _ => ConnectResult::Error,
        };
        endpoint.backend.add_connect(result, Duration::ZERO);
        info.dials.note_failure(&endpoint.backend.name, Some(&endpoint.addr), error);
        throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect over QUIC");
        self.failover.pass_over(&endpoint);
    }

    pub fn note_answered(self, info: &mut ConnectionInfo, now: Instant) {
        if let Some((endpoint, started)) = self.attempt {
            info.dials.note_connected(now - self.failover.started());
            endpoint.backend.add_connect(ConnectResult::Ok, now - started);
            self.failover.note_taken();
            info.endpoint = Some(endpoint);
        }
    }

    /// Refuses a client whose destination takes only TCP. Sending it to another would change the destinations' shares.
    fn demand_quic(&self) -> SessionStep {
        if self.failover.settings().quic {
            return Continue(());
        }
        refuse(Outcome::ConnectFailed, "the destination drawn doesn't have `quic: true`")
    }
}
