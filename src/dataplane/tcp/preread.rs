//! The wait for a whole hello, under one deadline.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use super::relay::{Peer, Received};
use crate::dataplane::connection_info::{ConnectionInfo, Ending, or_end};
use crate::model::address::ListenAddr;
use crate::protocol::{FirstFlight, Hello, HelloError, Part, postgres};
use crate::telemetry::Outcome;

pub struct Preread {
    /// The address of the listener that it came from.
    pub listener: ListenAddr,
    pub deadline: Instant,
    pub flight: FirstFlight,
}

impl Preread {
    pub fn new(listener: ListenAddr, info: &ConnectionInfo) -> Self {
        let settings = &info.ingress.settings;
        let flight = FirstFlight::new(info.is_from_proxy(), settings.postgres);
        Self { listener, deadline: info.accepted + settings.hello_timeout, flight }
    }

    /// Gives the hello once it is whole.
    pub fn read(
        &mut self,
        client: &mut Peer,
        info: &mut ConnectionInfo,
        buffer: &mut [u8],
        now: Instant,
    ) -> ControlFlow<Ending, Option<Hello>> {
        loop {
            match self.flight.next_part() {
                Ok(Some(Part::Hello(hello))) => return Continue(Some(hello)),
                Ok(Some(Part::ProxyHeader(addresses))) => or_end(info.identify(addresses))?,
                // A failure to send shows in the next read.
                Ok(Some(Part::Answer(answer))) => drop(client.send(answer, false)),
                Ok(None) => match client.recv(buffer) {
                    Received::Bytes(len) => self.flight.push(&buffer[..len]),
                    Received::Nothing if now < self.deadline => return Continue(None),
                    Received::Nothing => {
                        return Break(Ending::refused(
                            Outcome::HelloTimeout,
                            "no whole hello came within helloTimeout",
                        ));
                    }
                    Received::Fin | Received::Reset => {
                        return Break(self.flight.cut_short().map_or(Outcome::NoHello.into(), Ending::from));
                    }
                },
                Err(error) => {
                    if error == HelloError::PlainPostgres {
                        let _ = client.send(&postgres::tls_required(), true);
                    }
                    return Break(error.into());
                }
            }
        }
    }
}
