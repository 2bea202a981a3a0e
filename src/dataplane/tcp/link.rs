//! A connection that has its backend, and whose bytes the relay or the kernel forwards.

use std::ops::ControlFlow::{self, Continue};
use std::time::Instant;

use bytes::Bytes;

use super::dial::Dial;
use super::offloading::Offloading;
use super::relay::{Peer, Relay, Scratch};
use super::turn::{Cause, Next};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::offload::{Flow, Status};
use crate::net::idle::IdleClock;
use crate::protocol::Protocol;

pub struct Link {
    /// It is declared, and so dropped, before `forwarder`: an offloaded flow has to be there to correct the socket's last reset.
    pub backend: Peer,
    pub forwarder: Forwarder,
    /// Kept until the endpoint's first byte, so that a hello which the endpoint closes on can go to another.
    pub dial: Option<Box<Dial>>,
}

pub enum Forwarder {
    Relay(Relay),
    Kernel(Offloading),
}

pub enum LinkProgress {
    Pending(Next),
    DialAgain(Box<Dial>),
}

impl Link {
    pub fn new(backend: Peer, forwarder: Forwarder) -> Self {
        Self { backend, forwarder, dial: None }
    }

    /// The backend has had `sent` bytes of the first flight, and gets `unsent` next. With a `flow`, the kernel may take over.
    pub fn start(
        client: &Peer,
        backend: Peer,
        flow: Option<Flow>,
        unsent: Bytes,
        sent: usize,
        idle: IdleClock,
        now: Instant,
    ) -> Self {
        let sent = sent as u64;
        let forwarder = match flow {
            Some(flow) => Forwarder::Kernel(Offloading::new(flow, [client, &backend], sent, idle, now)),
            None => Forwarder::Relay(Relay::new(unsent, sent, idle, now)),
        };
        Self::new(backend, forwarder)
    }

    pub fn advance(
        &mut self,
        client: &mut Peer,
        info: &mut ConnectionInfo,
        scratch: &mut Scratch,
        cause: Cause,
        now: Instant,
    ) -> ControlFlow<Ending, LinkProgress> {
        let Self { backend, forwarder, dial } = self;
        match forwarder {
            Forwarder::Relay(relay) => {
                // Only a hello is ever sent twice.
                dial.take_if(|_| info.protocol != Protocol::Tls);
                // After a client's FIN, to close is the right answer.
                if let Some(mut dial) = dial.take_if(|_| backend.has_only_its_end() && !client.is_closing()) {
                    let client_is_waiting =
                        dial.has_all_of(relay.taken_from_client()) && !client.is_readable();
                    if relay.is_unanswered() && dial.note_unanswered(info, backend, client_is_waiting, now) {
                        info.endpoint = None;
                        return Continue(LinkProgress::DialAgain(dial));
                    }
                }
                let next = relay.run(client, backend, scratch, cause, now);
                info.count_bytes(relay.delivered());
                if let Some(dial) = dial.take_if(|_| relay.delivered()[1] > 0) {
                    dial.note_answered(info);
                }
                next.map_break(|outcome| Ending::from(outcome).by(relay.ended_by(outcome)))
                    .map_continue(LinkProgress::Pending)
            }
            Forwarder::Kernel(offloading) => {
                let progress = offloading.advance(client, backend, now);
                self.follow_offload(client, info, now);
                match self.forwarder {
                    Forwarder::Kernel(_) => progress.map_continue(|()| LinkProgress::Pending(Next::Wait)),
                    Forwarder::Relay(_) => self.advance(client, info, scratch, Cause::Event, now),
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.forwarder {
            Forwarder::Relay(relay) => relay.deadline(),
            Forwarder::Kernel(offloading) => Some(offloading.deadline()),
        }
    }

    /// Counts a flow that has been switched, and gives one that has been declined to the relay.
    pub fn follow_offload(&mut self, client: &Peer, info: &mut ConnectionInfo, now: Instant) {
        if let Forwarder::Kernel(offloading) = &self.forwarder
            && let Status::Declined(reason) = offloading.count(info)
        {
            self.forwarder = Forwarder::Relay(offloading.give_up(reason, [client, &self.backend], now));
        }
        if let Some(dial) = self.dial.take_if(|_| info.is_offloaded) {
            dial.note_answered(info);
        }
    }
}
