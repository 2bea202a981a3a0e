//! The rules of half-close and reset: which end is passed on, and when. It does no I/O.

use std::time::Duration;

/// Up to a first congestion window, a closed socket's queue can be left to the kernel. More may
/// take so long that the kernel gives up on it, or that the machine is gone after a drain.
const SAFE_TO_ABANDON: u64 = 16 * 1024;
/// Where a sandbox doesn't tell what is still queued, the kernel gets this long to send it.
const BLIND_FLUSH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelaySide {
    Client,
    Backend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceEnd {
    Fin,
    Reset,
}

/// The state of a direction's receiving socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Working,
    /// The socket broke after it had taken every byte so far.
    Broken,
    /// The socket broke, and bytes for it have been thrown away.
    Truncated,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Direction {
    /// How its source ended, once all the bytes before that have been passed on.
    pub end: Option<SourceEnd>,
    pub sink: Sink,
    pub delivered: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ClosingStep {
    /// Whether the backend, and the client, is due a FIN. These come before `next`.
    pub fins: [bool; 2],
    pub next: Closing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    /// There may be more to relay.
    NotYet,
    /// Both streams are whole, and the send queues have to empty before the close.
    Flush,
    /// Both streams are whole, and closing sends the last FIN.
    Close,
    /// This side has been sent all that the broken one said. It is reset once [`may_reset`] allows.
    Reset(RelaySide),
    /// Both sides are broken, so nobody is left to tell.
    Abandon,
}

/// `inbound` runs from the client to the backend. `is_flushed` costs a system call, so it is asked
/// only where its answer matters; it gives `None` where a sandbox doesn't tell.
pub fn decide(
    inbound: Direction,
    outbound: Direction,
    is_flushed: impl Fn(RelaySide) -> Option<bool>,
) -> ClosingStep {
    let fins = [inbound, outbound].map(|direction| direction.end == Some(SourceEnd::Fin));
    if fins == [true; 2] && inbound.sink != Sink::Truncated && outbound.sink != Sink::Truncated {
        let settled = |direction: Direction, sink| {
            direction.delivered <= SAFE_TO_ABANDON || is_flushed(sink).unwrap_or(true)
        };
        return if settled(inbound, RelaySide::Backend) && settled(outbound, RelaySide::Client) {
            ClosingStep { fins: [false; 2], next: Closing::Close }
        } else {
            ClosingStep { fins, next: Closing::Flush }
        };
    }
    let [client_broken, backend_broken] =
        [outbound, inbound].map(|direction| direction.sink != Sink::Working);
    let next = match (client_broken, backend_broken) {
        (true, true) => Closing::Abandon,
        (true, false) if inbound.end.is_some() => Closing::Reset(RelaySide::Backend),
        (false, true) if outbound.end.is_some() => Closing::Reset(RelaySide::Client),
        _ => Closing::NotYet,
    };
    ClosingStep { fins, next }
}

/// A reset throws the send queue away, so it waits for the bytes before it.
pub fn may_reset(is_flushed: Option<bool>, waited: Duration) -> bool {
    is_flushed.unwrap_or(waited >= BLIND_FLUSH)
}

#[cfg(test)]
mod tests {
    use super::Sink::*;
    use super::*;

    const OPEN: Option<SourceEnd> = None;
    const FIN: Option<SourceEnd> = Some(SourceEnd::Fin);
    const RESET: Option<SourceEnd> = Some(SourceEnd::Reset);

    #[test]
    fn each_end_is_passed_on_in_its_turn_whichever_side_it_comes_from() {
        // How the client's stream ended and the backend's state; the same for the other direction.
        for (there, back, fins, next) in [
            ((OPEN, Working), (OPEN, Working), [false, false], Closing::NotYet),
            ((FIN, Working), (OPEN, Working), [true, false], Closing::NotYet),
            ((FIN, Working), (FIN, Working), [false, false], Closing::Close),
            ((FIN, Working), (FIN, Broken), [false, false], Closing::Close),
            ((OPEN, Working), (OPEN, Broken), [false, false], Closing::NotYet),
            ((OPEN, Working), (FIN, Truncated), [false, true], Closing::NotYet),
            ((RESET, Working), (OPEN, Broken), [false, false], Closing::Reset(RelaySide::Backend)),
            ((RESET, Working), (FIN, Broken), [false, true], Closing::Reset(RelaySide::Backend)),
            ((FIN, Working), (OPEN, Truncated), [true, false], Closing::Reset(RelaySide::Backend)),
            ((FIN, Working), (FIN, Truncated), [true, true], Closing::Reset(RelaySide::Backend)),
            ((OPEN, Broken), (OPEN, Truncated), [false, false], Closing::Abandon),
        ] {
            let [there, back] = [there, back].map(|(end, sink)| Direction { end, sink, delivered: 100 });
            let never_asked = |_| panic!("a small stream needs no flush");
            assert_eq!(decide(there, back, never_asked), ClosingStep { fins, next }, "{there:?} {back:?}");
            let next =
                if matches!(next, Closing::Reset(_)) { Closing::Reset(RelaySide::Client) } else { next };
            let mirrored = ClosingStep { fins: [fins[1], fins[0]], next };
            assert_eq!(decide(back, there, never_asked), mirrored, "{back:?} {there:?}");
        }
    }

    #[test]
    fn a_large_stream_is_flushed_before_the_close() {
        let whole = |delivered| Direction { end: FIN, sink: Working, delivered };
        for (flushed, fin, next) in [
            (Some(false), true, Closing::Flush),
            (Some(true), false, Closing::Close),
            (None, false, Closing::Close),
        ] {
            let decision = decide(whole(SAFE_TO_ABANDON), whole(SAFE_TO_ABANDON + 1), |side| {
                assert_eq!(side, RelaySide::Client);
                flushed
            });
            assert_eq!(decision, ClosingStep { fins: [fin; 2], next });
        }
    }

    #[test]
    fn a_reset_waits_for_the_send_queue() {
        for (flushed, waited, expected) in [
            (Some(true), Duration::ZERO, true),
            (Some(false), BLIND_FLUSH * 100, false),
            (None, BLIND_FLUSH / 2, false),
            (None, BLIND_FLUSH, true),
        ] {
            assert_eq!(may_reset(flushed, waited), expected, "{flushed:?} {waited:?}");
        }
    }
}
