//! Datagrams in batches, with their ECN bits and the address that they were sent to.

mod datagram;
mod socket;

use std::io;

pub use datagram::{Datagram, OwnedDatagram, Recipient};
pub use socket::{RecvBatch, ask_for_destination, open, tune};
use socket2::Socket;

/// The most that the kernel takes in one call with GSO, which cuts a run into datagrams as late as it can.
const MAX_RUN: usize = 64;
const MAX_RUN_BYTES: usize = 65_000;

#[derive(Default)]
pub struct SendReport {
    pub bytes: usize,
    pub dropped: usize,
    /// Whether the peer has said that nothing listens at its port.
    pub was_refused: bool,
    pub error: Option<io::Error>,
}

/// Sends what the socket takes at once, and drops the rest.
pub fn send(socket: &Socket, peer: Recipient, mut datagrams: &[Datagram<'_>]) -> SendReport {
    let mut sent = SendReport::default();
    while let Some(run) = datagrams.split_off(..run_len(datagrams)).filter(|run| !run.is_empty()) {
        let Err(error) = send_run(socket, peer, run, &mut sent) else { continue };
        // A route may refuse a run yet take its datagrams one by one, and that can change at any time.
        if run.len() > 1 && error.kind() != io::ErrorKind::WouldBlock {
            sent.dropped +=
                run.chunks(1).filter(|one| send_run(socket, peer, one, &mut sent).is_err()).count();
        } else {
            sent.dropped += run.len();
        }
        sent.error = Some(error);
    }
    sent
}

fn send_run(socket: &Socket, peer: Recipient, run: &[Datagram<'_>], sent: &mut SendReport) -> io::Result<()> {
    let result = socket::send(socket, peer, run);
    sent.was_refused |= result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
    result.map(|bytes| sent.bytes += bytes)
}

/// How many of the first datagrams can go together: those of one size and marking, and a shorter one after them.
fn run_len(datagrams: &[Datagram<'_>]) -> usize {
    let Some((first, rest)) = datagrams.split_first() else { return 0 };
    let size = first.bytes.len();
    let mut len = 1;
    for next in rest.iter().take((MAX_RUN_BYTES / size.max(1)).clamp(1, MAX_RUN) - 1) {
        len += usize::from(next.ecn == first.ecn && (1..=size).contains(&next.bytes.len()));
        if next.ecn != first.ecn || next.bytes.len() != size || size == 0 {
            break;
        }
    }
    len
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_another_size_or_marking_and_at_the_limits() {
        let zeros = [0; 1500];
        let len = |datagrams: &[(usize, u8)]| {
            run_len(
                &datagrams
                    .iter()
                    .map(|&(len, ecn)| Datagram { bytes: &zeros[..len], ecn })
                    .collect::<Vec<_>>(),
            )
        };
        assert_eq!(len(&[(100, 0), (100, 0), (50, 0), (50, 0)]), 3);
        assert_eq!(len(&[(100, 0), (101, 0)]), 1);
        assert_eq!(len(&[(100, 2), (100, 2), (100, 3), (100, 2)]), 2);
        assert_eq!((len(&[(100, 0), (0, 0)]), len(&[(0, 0), (0, 0), (0, 0)])), (1, 1));
        assert_eq!((len(&[(100, 0); 70]), len(&[(1500, 0); 70])), (64, 43));
    }
}
