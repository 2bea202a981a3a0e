//! The wait for a whole hello, under one deadline.

use std::time::Instant;

use crate::dataplane::connection_info::{ConnectionInfo, Ending};
use crate::dataplane::tcp::relay::{Peer, Received};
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
    pub fn read(
        &mut self,
        client: &mut Peer,
        info: &mut ConnectionInfo,
        buffer: &mut [u8],
        now: Instant,
    ) -> Result<Option<Hello>, Ending> {
        loop {
            match self.flight.next_part() {
                Ok(Some(Part::Hello(hello))) => return Ok(Some(hello)),
                Ok(Some(Part::ProxyHeader(addresses))) => {
                    info.client = addresses.map_or(info.client, |addresses| addresses.client);
                    info.server = addresses.map(|addresses| addresses.server);
                    info.pass_guards()?;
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
