//! The wait for a whole hello, under one deadline.

use std::time::Instant;

use super::{Ending, Visit};
use crate::address::ListenAddr;
use crate::hello::{FirstFlight, Hello, HelloError, Part, postgres};
use crate::relay::{Peer, Received};
use crate::telemetry::Outcome;

pub struct Greeting {
    /// The address of the listener that it came from.
    pub listener: ListenAddr,
    pub deadline: Instant,
    pub flight: FirstFlight,
}

impl Greeting {
    pub fn read(
        &mut self,
        client: &mut Peer,
        visit: &mut Visit,
        buffer: &mut [u8],
        now: Instant,
    ) -> Result<Option<Hello>, Ending> {
        loop {
            match self.flight.next_part() {
                Ok(Some(Part::Hello(hello))) => return Ok(Some(hello)),
                Ok(Some(Part::ProxyHeader(addresses))) => {
                    visit.client = addresses.map_or(visit.client, |addresses| addresses.client);
                    visit.server = addresses.map(|addresses| addresses.server);
                    visit.pass_guards()?;
                }
                // A failure to send shows in the next read.
                Ok(Some(Part::Answer(answer))) => drop(client.send(answer, false)),
                Ok(None) => match client.recv(buffer) {
                    Received::Bytes(len) => self.flight.push(&buffer[..len]),
                    Received::Nothing if now < self.deadline => return Ok(None),
                    Received::Nothing => {
                        return Err(Ending::refused(
                            Outcome::HelloTimeout,
                            "no whole hello came within helloTimeout",
                        ));
                    }
                    Received::Fin | Received::Reset => {
                        return Err(self.flight.cut_short().map_or(Outcome::NoHello.into(), Ending::from));
                    }
                },
                Err(error) => {
                    if error == HelloError::PlainPostgres {
                        let _ = client.send(&postgres::tls_required(), true);
                    }
                    return Err(error.into());
                }
            }
        }
    }
}
