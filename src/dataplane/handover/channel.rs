//! The socket between the old process and the new. A message is its length, which carries any descriptors, and JSON.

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

use super::format::{Ack, Message};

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
