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
//! Every type that a message holds is part of the format. A field may be added if it has a default and may be
//! ignored. Any other change needs a new number, which the test of `format-1.json` makes plain.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::dataplane::offload::SavedFlow;
use crate::dataplane::quic::SavedSession;
use crate::dataplane::tcp::SavedPhase;
use crate::route::SavedTable;
use crate::telemetry::{Record, SavedStats};
use crate::upstream::{InheritedAnswers, SavedHealth};

pub const FORMAT: u8 = 1;

/// From the old process.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// It is sent before the new process starts, so that one can tell at once whether there is any.
    Offer {
        formats: Vec<u8>,
    },
    Answers(InheritedAnswers),
    /// Their sockets come with it, in the same order.
    Connections(Vec<SavedConnection>),
    /// The same for QUIC. It is sent only if there are any, so a release without QUIC can take over from an idle one.
    Sessions(Vec<SavedSession>),
    State(Box<SavedState>),
    /// Before this the connections are the old process's, and after it the new one's.
    Commit,
    /// The offloaded connections once more, by their ids. They have gone on moving since they were sent.
    Flows(Vec<(u64, SavedFlow)>),
}

/// From the new process: one byte, which is all that the first release reads.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Reply {
    /// The number of the format.
    Accept = FORMAT,
    Ready = b'r',
    Received = b'a',
    Serving = b'!',
}

#[derive(Serialize, Deserialize)]
pub struct SavedConnection {
    pub record: Record,
    /// What the client connected to, if a PROXY header said.
    pub server: Option<SocketAddr>,
    pub tcp: SavedPhase,
}

#[derive(Serialize, Deserialize)]
pub struct SavedState {
    pub stats: SavedStats,
    pub health: SavedHealth,
    pub table: SavedTable,
    /// Newest first.
    pub refused: Vec<Record>,
    /// No connection has had a higher id.
    pub last_id: u64,
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn holds(now: &Value, then: &Value) -> bool {
        match (now, then) {
            (Value::Object(now), Value::Object(then)) => {
                then.iter().all(|(key, then)| now.get(key).is_some_and(|now| holds(now, then)))
            }
            (Value::Array(now), Value::Array(then)) => {
                now.len() == then.len() && now.iter().zip(then).all(|(now, then)| holds(now, then))
            }
            _ => now == then,
        }
    }

    #[test]
    fn format_1_is_read_whole_and_written_as_it_was() {
        let messages: Vec<Value> = serde_json::from_str(include_str!("format-1.json")).unwrap();
        for then in messages {
            let now = serde_json::to_value(Message::deserialize(&then).unwrap()).unwrap();
            assert!(holds(&now, &then), "{now:#}");
        }
    }
}
