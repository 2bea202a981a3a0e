//! What two processes say to each other in an upgrade.
//!
//! ```text
//! old                        new
//! Offer                 ─►
//!                       ◄─   Accept
//! Answers               ─►   loads its configuration
//!                       ◄─   Ready
//! stops its workers
//! Connections…          ─►
//! Sessions…, State      ─►
//!                       ◄─   Received
//! Commit                ─►   starts its workers
//!                       ◄─   Serving
//! detaches its offload
//! Flows, if it had any  ─►
//! ```
//!
//! Without a format in common, the upgrade fails, and the old process serves on.
//!
//! A message holds only types that exist for the format, and the words and names that the access log and the metrics
//! have released. A field may be added if it has a default and may be ignored. Any other change needs a new number.
//! `tests/released/upgrade-format-1.json` has the messages of the release, and the test below holds the code to them.

use serde::{Deserialize, Serialize};

use super::record::SavedRecord;
use super::saved::{SavedConnection, SavedFlow};
use crate::dataplane::quic::SavedSession;
use crate::route::SavedTable;
use crate::telemetry::SavedStats;
use crate::upstream::{InheritedAnswers, SavedHealth};

pub const FORMAT: u8 = 1;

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
    /// Before this the connections are the old process's, and after it the new one's.
    Commit,
    /// The offloaded connections once more, by their ids. They have gone on moving since they were sent.
    Flows(Vec<(u64, SavedFlow)>),
}

/// From the new process: one byte.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Ack {
    /// The number of the format.
    Accept = FORMAT,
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
    use serde_json::Value;

    use super::*;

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
