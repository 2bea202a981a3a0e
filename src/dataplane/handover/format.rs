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

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use super::saved::{SavedConnection, SavedFlow, SavedRecord};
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

/// The socket between the old process and the new. A message is its length, which carries any descriptors, and JSON.
pub struct Channel(pub(super) UnixStream);

impl Channel {
    /// Linux takes 253 descriptors in one message.
    pub const MAX_DESCRIPTORS: usize = 250;
    const SPACE: usize = rustix::cmsg_space!(ScmRights(Channel::MAX_DESCRIPTORS));

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// How long any one read or write may take from now on.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(timeout))?;
        self.0.set_write_timeout(Some(timeout))
    }

    pub fn send(&mut self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let len = (body.len() as u64).to_be_bytes();
        let mut space = [MaybeUninit::uninit(); Self::SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let sent =
            retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&len)], &mut control, SendFlags::empty()))?;
        self.0.write_all(&len[sent..])?;
        self.0.write_all(&body)
    }

    pub fn receive(&mut self) -> io::Result<(Message, Vec<OwnedFd>)> {
        let mut len = [0; 8];
        let mut space = [MaybeUninit::uninit(); Self::SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut len)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other("the limit on open files leaves no room for the connections"));
        }
        let rights =
            |message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None };
        let descriptors = control.drain().filter_map(rights).flatten().collect();
        self.0.read_exact(&mut len[received.bytes..])?;
        let mut body = Vec::new();
        (&self.0).take(u64::from_be_bytes(len)).read_to_end(&mut body)?;
        Ok((serde_json::from_slice(&body)?, descriptors))
    }

    /// Whether a message has come, without waiting for one.
    pub fn has_message(&self) -> bool {
        rustix::net::recv(&self.0, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT)
            .is_ok_and(|(len, _)| len > 0)
    }

    pub fn ack(&mut self, ack: Ack) -> io::Result<()> {
        self.0.write_all(&[ack as u8])
    }

    pub fn receive_ack(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.0.read_exact(&mut byte).map(|()| byte[0])
    }

    pub fn expect(&mut self, wanted: Ack) -> io::Result<()> {
        if self.receive_ack()? != wanted as u8 {
            return Err(io::Error::other("the new process answered out of turn"));
        }
        Ok(())
    }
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
