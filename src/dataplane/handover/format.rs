//! What two processes say to each other in an upgrade.
//!
//! ```text
//! old                        new
//! Offer                 ─►
//!                       ◄─   the number of a format
//! Answers               ─►   loads its configuration
//!                       ◄─   Ready
//! stops its workers
//! Connections…          ─►
//! Sessions…, State      ─►   prepares the connections, and touches none
//!                       ◄─   Received
//! Commit                ─►   takes the pid file and the control socket
//!                       ◄─   Serving
//! lets go of everything      starts its workers
//! Flows                 ─►
//! ```
//!
//! Until Serving the connections are the old process's, and it goes on with them if the new one fails.
//! Without a format in common, the upgrade fails in that way.
//!
//! A message holds only types that exist for the format, and the words and names that the access log and the metrics
//! have released. A field may be added if it has a default and may be ignored. Any other change needs a new number.
//! `tests/released/upgrade-format-1.json` has the messages of the release, and the test below holds the code to them.

use serde::{Deserialize, Serialize};

use super::saved::{SavedConnection, SavedFlow, SavedRecord};
use crate::dataplane::quic::SavedSession;
use crate::route::SavedTable;
use crate::telemetry::SavedStats;
use crate::upstream::{InheritedAnswers, SavedHealth};

/// The formats have the same messages, and differ in what the processes promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Format {
    /// The new process may read and write the connections from Commit on. Flows comes late, and only if there are any.
    StartsAtCommit = 1,
    /// As drawn above.
    StartsAtServing = 2,
}

impl Format {
    pub const ALL: [Self; 2] = [Self::StartsAtCommit, Self::StartsAtServing];

    pub fn numbered(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|format| *format as u8 == number)
    }
}

/// From the old process.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The offer is sent before the new process starts, so that process needn't wait to learn that there is none.
    Offer {
        formats: Vec<u8>,
    },
    Answers(InheritedAnswers),
    /// Their sockets come with it, in the same order.
    Connections(Vec<SavedConnection>),
    /// QUIC sessions, whose sockets come in the same way.
    Sessions(Vec<SavedSession>),
    State(Box<SavedState>),
    /// The new process may take the connections.
    Commit,
    /// The old process has closed its copies of the sockets. These are the offloaded connections once more, by their
    /// ids, as they have gone on moving since they were sent.
    Flows(Vec<(u64, SavedFlow)>),
}

impl Message {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Offer { .. } => "Offer",
            Self::Answers(_) => "Answers",
            Self::Connections(_) => "Connections",
            Self::Sessions(_) => "Sessions",
            Self::State(_) => "State",
            Self::Commit => "Commit",
            Self::Flows(_) => "Flows",
        }
    }
}

/// From the new process: one byte.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Ack {
    Ready = b'r',
    Received = b'a',
    Serving = b'!',
}

#[derive(Serialize, Deserialize)]
pub struct SavedState {
    pub stats: SavedStats,
    pub health: SavedHealth,
    pub table: SavedTable,
    /// Newest first.
    pub refused: Vec<SavedRecord>,
    /// No connection has had a higher id.
    pub last_id: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    /// Both directions of an upgrade depend on this: the release reads what is written here.
    #[test]
    fn format_1_is_read_whole_and_written_as_it_was() {
        let sample = include_str!("../../../tests/released/upgrade-format-1.json");
        for recorded in serde_json::from_str::<Vec<Value>>(sample).unwrap() {
            let written = serde_json::to_value(Message::deserialize(&recorded).unwrap()).unwrap();
            assert_eq!(written, recorded);
        }
    }
}
