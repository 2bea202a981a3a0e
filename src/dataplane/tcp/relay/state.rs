//! What is known of one socket, from the poller's events and the results of calls. It does no I/O.

use std::io::ErrorKind;

use serde::{Deserialize, Serialize};

use crate::sys;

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

/// The events that a socket needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Watch {
    Reads,
    Writes,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Received {
    Bytes(usize),
    Nothing,
    Fin,
    Reset,
}

/// In an upgrade, the next process is told only what its own poller can't tell it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SocketState {
    #[serde(skip)]
    input: Input,
    #[serde(skip)]
    output: Output,
    condition: Condition,
    #[serde(skip)]
    reads: Reads,
    write_half: WriteHalf,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Input {
    #[default]
    Empty,
    Ready,
    /// It has bytes that the other side can't take yet, so news of more would be a wasted wake-up.
    Backlogged,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Output {
    /// Most sockets never fill up, and are spared the wake-ups for being writable.
    #[default]
    NeverBlocked,
    Blocked,
    Unblocked,
}

/// A socket only ever moves down this list.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Condition {
    #[default]
    Open,
    /// The end of its stream is queued, so reading goes on until that is met.
    Closing,
    /// Nothing more can be sent to it.
    Broken,
    /// A call other than `recv` took the socket's error, so `recv` will report a false clean end.
    ErrorTaken,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Reads {
    #[default]
    Plain,
    /// An urgent byte stalls `splice` and cuts a read short, so the socket is copied until it is empty.
    Urgent,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum WriteHalf {
    #[default]
    Open,
    Shut,
}

impl SocketState {
    pub fn on_ready(&mut self, ready: Readiness) {
        if self.input == Input::Empty && (ready.readable || ready.closing || ready.error || ready.urgent) {
            self.input = Input::Ready;
        }
        if self.output == Output::Blocked && (ready.writable || ready.error) {
            self.output = Output::Unblocked;
        }
        if ready.urgent {
            self.reads = Reads::Urgent;
        }
        if ready.error {
            self.worsen(Condition::Broken);
        } else if ready.closing {
            self.worsen(Condition::Closing);
        }
    }

    /// Says what the result of a `recv` into a buffer of `capacity` bytes means.
    pub fn on_recv(&mut self, result: Result<usize, ErrorKind>, capacity: usize) -> Received {
        match result {
            Ok(0) if self.condition == Condition::ErrorTaken => Received::Reset,
            Ok(0) => Received::Fin,
            Ok(len) => {
                if sys::SHORT_READ_DRAINS
                    && len < capacity
                    && !self.is_closing()
                    && self.reads == Reads::Plain
                {
                    self.on_drained();
                }
                Received::Bytes(len)
            }
            Err(ErrorKind::WouldBlock) => {
                self.on_drained();
                Received::Nothing
            }
            Err(_) => {
                self.worsen(Condition::Broken);
                Received::Reset
            }
        }
    }

    pub fn on_drained(&mut self) {
        (self.input, self.reads) = (Input::Empty, Reads::Plain);
    }

    /// Stops read events until what is queued has been read.
    pub fn on_backlog(&mut self) {
        if self.input == Input::Ready {
            self.input = Input::Backlogged;
        }
    }

    pub fn on_blocked(&mut self) {
        self.output = Output::Blocked;
    }

    /// A call other than `recv` has failed. If the peer's FIN came before its reset, its stream is still whole.
    pub fn on_failure(&mut self, after_fin: bool) {
        self.on_ready(Readiness { error: true, ..Readiness::default() });
        if !after_fin {
            self.worsen(Condition::ErrorTaken);
        }
    }

    /// Closes the write half, and says whether it was open.
    pub fn shut(&mut self) -> bool {
        std::mem::replace(&mut self.write_half, WriteHalf::Shut) == WriteHalf::Open
    }

    pub fn watch(self) -> Watch {
        match (self.input, self.output) {
            (Input::Backlogged, _) => Watch::Writes,
            (_, Output::NeverBlocked) => Watch::Reads,
            (_, Output::Blocked | Output::Unblocked) => Watch::Both,
        }
    }

    pub fn is_readable(self) -> bool {
        self.input != Input::Empty
    }

    pub fn is_writable(self) -> bool {
        self.output != Output::Blocked
    }

    pub fn is_closing(self) -> bool {
        self.condition >= Condition::Closing
    }

    pub fn is_broken(self) -> bool {
        self.condition >= Condition::Broken
    }

    pub fn can_splice(self) -> bool {
        self.reads == Reads::Plain
    }

    fn worsen(&mut self, condition: Condition) {
        self.condition = self.condition.max(condition);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Event = fn(&mut SocketState);

    const READABLE: Event = |state| state.on_ready(Readiness { readable: true, ..Readiness::default() });
    const WRITABLE: Event = |state| state.on_ready(Readiness { writable: true, ..Readiness::default() });
    const CLOSING: Event = |state| state.on_ready(Readiness { closing: true, ..Readiness::default() });
    const ERROR: Event = |state| state.on_ready(Readiness { error: true, ..Readiness::default() });
    const URGENT: Event = |state| state.on_ready(Readiness { urgent: true, ..Readiness::default() });
    const SEND_FAILS: Event = |state| state.on_failure(false);
    const SEND_FAILS_AFTER_FIN: Event = |state| state.on_failure(true);
    const BLOCKED: Event = SocketState::on_blocked;
    const BACKLOG: Event = SocketState::on_backlog;
    const DRAINED: Event = SocketState::on_drained;

    fn after(events: &[Event]) -> SocketState {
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
        let table: [(&[Event], _, _, _); 11] = [
            (&[READABLE], Ok(10), Bytes(10), [true, false]),
            (&[READABLE], Ok(3), Bytes(3), [!sys::SHORT_READ_DRAINS, false]),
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
        let table: [(&[Event], _, _); 7] = [
            (&[], Watch::Reads, true),
            (&[BLOCKED], Watch::Both, false),
            (&[BLOCKED, WRITABLE], Watch::Both, true),
            (&[BLOCKED, ERROR], Watch::Both, true),
            (&[BACKLOG], Watch::Reads, true),
            (&[READABLE, BACKLOG, READABLE], Watch::Writes, true),
            (&[READABLE, BACKLOG, DRAINED], Watch::Reads, true),
        ];
        for (row, (events, watch, writable)) in table.into_iter().enumerate() {
            assert_eq!((after(events).watch(), after(events).is_writable()), (watch, writable), "row {row}");
        }
    }

    #[test]
    fn a_fin_is_sent_once() {
        let mut state = SocketState::default();
        assert_eq!([state.shut(), state.shut()], [true, false]);
    }
}
