//! What is known of one socket, from the poller's events and the results of calls. It does no I/O.

use std::io::ErrorKind;

use mio::Interest;

use crate::dataplane::handover::saved::{SavedCondition, SavedSocket, SavedWriteHalf};

/// Priority events report urgent bytes, which stall `splice`.
const READS: Interest = Interest::READABLE.add(Interest::PRIORITY);

/// What the poller has said of a socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
    /// A FIN or a reset has come.
    pub closing: bool,
    pub error: bool,
    pub urgent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Received {
    Bytes(usize),
    Nothing,
    Fin,
    Reset,
}

#[derive(Clone, Copy, Default)]
pub struct SocketState {
    input: ReadState,
    output: WriteState,
    condition: SocketCondition,
    /// An urgent byte stalls `splice` and cuts a read short, so the socket is copied until it is empty.
    pub has_urgent: bool,
    /// Whether the write half is closed.
    is_shut: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ReadState {
    #[default]
    Empty,
    Ready,
    /// The socket has bytes that the other side can't take yet, so news of more would be a wasted wake-up.
    Backlogged,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum WriteState {
    /// Most sockets never fill up, and are spared the wake-ups for being writable.
    #[default]
    NeverBlocked,
    Blocked,
    Unblocked,
}

/// A socket only ever moves down this list.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum SocketCondition {
    #[default]
    Open,
    /// The end of the stream is queued, so reading goes on until that is met.
    Closing,
    /// Nothing more can be sent to the socket.
    Broken,
    /// A call other than `recv` took the socket's error, so `recv` will report a false clean end.
    ErrorTaken,
}

impl SocketState {
    pub fn on_ready(&mut self, ready: Readiness) {
        let has_input = ready.readable || ready.closing || ready.error || ready.urgent;
        if self.input == ReadState::Empty && has_input {
            self.input = ReadState::Ready;
        }
        if self.output == WriteState::Blocked && (ready.writable || ready.error) {
            self.output = WriteState::Unblocked;
        }
        self.has_urgent |= ready.urgent;
        if ready.error {
            self.worsen(SocketCondition::Broken);
        } else if ready.closing {
            self.worsen(SocketCondition::Closing);
        }
    }

    /// Says what the result of a `recv` into a buffer of `capacity` bytes means.
    pub fn on_recv(&mut self, result: Result<usize, ErrorKind>, capacity: usize) -> Received {
        match result {
            Ok(0) if self.condition == SocketCondition::ErrorTaken => Received::Reset,
            Ok(0) => Received::Fin,
            Ok(len) => {
                // Urgent bytes and ends are reported as events, so any other short read has emptied the socket.
                if len < capacity && !self.is_closing() && !self.has_urgent {
                    self.on_drained();
                }
                Received::Bytes(len)
            }
            Err(ErrorKind::WouldBlock) => {
                self.on_drained();
                Received::Nothing
            }
            Err(_) => {
                self.worsen(SocketCondition::Broken);
                Received::Reset
            }
        }
    }

    pub fn on_drained(&mut self) {
        self.input = ReadState::Empty;
        self.has_urgent = false;
    }

    /// Stops read events until what is queued has been read.
    pub fn on_backlog(&mut self) {
        if self.input == ReadState::Ready {
            self.input = ReadState::Backlogged;
        }
    }

    pub fn on_blocked(&mut self) {
        self.output = WriteState::Blocked;
    }

    /// A call other than `recv` has failed. If the peer's FIN came before its reset, its stream is still whole.
    pub fn on_failure(&mut self, after_fin: bool) {
        self.on_ready(Readiness { error: true, ..Readiness::default() });
        if !after_fin {
            self.worsen(SocketCondition::ErrorTaken);
        }
    }

    /// Closes the write half, and says whether it was open.
    pub fn shut(&mut self) -> bool {
        !std::mem::replace(&mut self.is_shut, true)
    }

    /// The events that the socket needs.
    pub fn watch(self) -> Interest {
        match (self.input, self.output) {
            (ReadState::Backlogged, _) => Interest::WRITABLE,
            (_, WriteState::NeverBlocked) => READS,
            (_, WriteState::Blocked | WriteState::Unblocked) => READS | Interest::WRITABLE,
        }
    }

    pub fn is_readable(self) -> bool {
        self.input != ReadState::Empty
    }

    pub fn is_shut(self) -> bool {
        self.is_shut
    }

    pub fn is_writable(self) -> bool {
        self.output != WriteState::Blocked
    }

    /// Whether a FIN or a reset has come.
    pub fn is_closing(self) -> bool {
        self.condition >= SocketCondition::Closing
    }

    pub fn is_broken(self) -> bool {
        self.condition >= SocketCondition::Broken
    }

    fn worsen(&mut self, condition: SocketCondition) {
        self.condition = self.condition.max(condition);
    }
}

impl From<SocketState> for SavedSocket {
    fn from(state: SocketState) -> Self {
        let condition = match state.condition {
            SocketCondition::Open => SavedCondition::Open,
            SocketCondition::Closing => SavedCondition::Closing,
            SocketCondition::Broken => SavedCondition::Broken,
            SocketCondition::ErrorTaken => SavedCondition::ErrorTaken,
        };
        let write_half = if state.is_shut { SavedWriteHalf::Shut } else { SavedWriteHalf::Open };
        Self { condition, write_half }
    }
}

impl From<SavedSocket> for SocketState {
    fn from(saved: SavedSocket) -> Self {
        let condition = match saved.condition {
            SavedCondition::Open => SocketCondition::Open,
            SavedCondition::Closing => SocketCondition::Closing,
            SavedCondition::Broken => SocketCondition::Broken,
            SavedCondition::ErrorTaken => SocketCondition::ErrorTaken,
        };
        Self { condition, is_shut: saved.write_half == SavedWriteHalf::Shut, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Happening = fn(&mut SocketState);

    const READABLE: Happening = |state| state.on_ready(Readiness { readable: true, ..Readiness::default() });
    const WRITABLE: Happening = |state| state.on_ready(Readiness { writable: true, ..Readiness::default() });
    const CLOSING: Happening = |state| state.on_ready(Readiness { closing: true, ..Readiness::default() });
    const ERROR: Happening = |state| state.on_ready(Readiness { error: true, ..Readiness::default() });
    const URGENT: Happening = |state| state.on_ready(Readiness { urgent: true, ..Readiness::default() });
    const SEND_FAILS: Happening = |state| state.on_failure(false);
    const SEND_FAILS_AFTER_FIN: Happening = |state| state.on_failure(true);
    const BLOCKED: Happening = SocketState::on_blocked;
    const BACKLOG: Happening = SocketState::on_backlog;
    const DRAINED: Happening = SocketState::on_drained;

    fn after(events: &[Happening]) -> SocketState {
        let mut state = SocketState::default();
        for event in events {
            event(&mut state);
        }
        state
    }

    #[test]
    fn what_a_read_means() {
        use Received::*;
        // The events, the result of a read into 10 bytes, its meaning, and then: readable, broken.
        let table: [(&[Happening], _, _, _); 11] = [
            (&[READABLE], Ok(10), Bytes(10), [true, false]),
            (&[READABLE], Ok(3), Bytes(3), [false, false]),
            (&[CLOSING], Ok(3), Bytes(3), [true, false]),
            (&[URGENT], Ok(3), Bytes(3), [true, false]),
            (&[URGENT], Err(ErrorKind::WouldBlock), Nothing, [false, false]),
            (&[CLOSING], Ok(0), Fin, [true, false]),
            (&[READABLE], Err(ErrorKind::ConnectionReset), Reset, [true, true]),
            (&[ERROR], Ok(0), Fin, [true, true]),
            (&[SEND_FAILS], Ok(3), Bytes(3), [true, true]),
            (&[SEND_FAILS, ERROR, CLOSING], Ok(0), Reset, [true, true]),
            (&[SEND_FAILS_AFTER_FIN], Ok(0), Fin, [true, true]),
        ];
        for (row, (events, result, meaning, flags)) in table.into_iter().enumerate() {
            let mut state = after(events);
            assert_eq!(state.on_recv(result, 10), meaning, "row {row}");
            assert_eq!([state.is_readable(), state.is_broken()], flags, "row {row}");
        }
    }

    #[test]
    fn what_is_watched_and_when_a_send_is_tried() {
        let table: [(&[Happening], _, _); 7] = [
            (&[], READS, true),
            (&[BLOCKED], READS | Interest::WRITABLE, false),
            (&[BLOCKED, WRITABLE], READS | Interest::WRITABLE, true),
            (&[BLOCKED, ERROR], READS | Interest::WRITABLE, true),
            (&[BACKLOG], READS, true),
            (&[READABLE, BACKLOG, READABLE], Interest::WRITABLE, true),
            (&[READABLE, BACKLOG, DRAINED], READS, true),
        ];
        for (row, (events, watch, writable)) in table.into_iter().enumerate() {
            assert_eq!((after(events).watch(), after(events).is_writable()), (watch, writable), "row {row}");
        }
    }

    #[test]
    fn an_upgrade_keeps_the_condition_and_the_fin() {
        let shut: Happening = |state| _ = state.shut();
        for event in [READABLE, CLOSING, ERROR, SEND_FAILS, shut] {
            let before = after(&[event]);
            let resumed = SocketState::from(SavedSocket::from(before));
            assert!(resumed.condition == before.condition && resumed.is_shut == before.is_shut);
        }
    }

    #[test]
    fn a_fin_is_sent_once() {
        let mut state = SocketState::default();
        assert_eq!([state.shut(), state.shut()], [true, false]);
    }
}
