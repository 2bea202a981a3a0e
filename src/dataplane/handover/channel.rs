//! The socket between the old process and the new.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::format::{Ack, Format, Message};

const LOOK: Duration = Duration::from_millis(200);

/// Divides a wait into short looks, each with the time that those before it took. Counting them, in place of reading
/// the clock, keeps a process that was itself paused, perhaps with its whole machine, from blaming the other.
pub fn looks_within(patience: Duration) -> impl Iterator<Item = (Duration, Duration)> {
    (0..).map(|count| (LOOK * count, LOOK)).take_while(move |(waited, _)| *waited < patience)
}

/// Whether the error says that the other process has closed its end.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// A message is its length, which carries any descriptors, and JSON.
pub struct Channel {
    pub(super) stream: UnixStream,
    /// How long a write, or the read of an ack, may make no progress.
    patience: Duration,
}

impl Channel {
    /// Linux takes 253 descriptors in one message.
    pub const MAX_DESCRIPTORS: usize = 250;
    const SPACE: usize = rustix::cmsg_space!(ScmRights(Channel::MAX_DESCRIPTORS));

    /// It waits for ever, until [`Self::set_patience`].
    pub(super) fn new(stream: UnixStream) -> Self {
        Self { stream, patience: Duration::MAX }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { stream: self.stream.try_clone()?, patience: self.patience })
    }

    pub fn set_patience(&mut self, patience: Duration) -> io::Result<()> {
        self.patience = patience;
        self.stream.set_read_timeout(Some(LOOK))?;
        self.stream.set_write_timeout(Some(LOOK))
    }

    pub fn send(&mut self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let len = (body.len() as u64).to_be_bytes();
        let mut space = [MaybeUninit::uninit(); Self::SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let sent = self.patiently(|stream| {
            Ok(sendmsg(stream, &[IoSlice::new(&len)], &mut control, SendFlags::empty())?)
        })?;
        self.write_all(&len[sent..])?;
        self.write_all(&body).inspect(|()| tracing::debug!("hand-over: sent {}", message.name()))
    }

    pub fn receive(&mut self) -> io::Result<(Message, Vec<OwnedFd>)> {
        let mut len = [0; 8];
        let mut space = [MaybeUninit::uninit(); Self::SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            recvmsg(&self.stream, &mut [IoSliceMut::new(&mut len)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other("the limit on open files leaves no room for the connections"));
        }
        let rights =
            |message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None };
        let descriptors = control.drain().filter_map(rights).flatten().collect();
        self.stream.read_exact(&mut len[received.bytes..])?;
        let len = u64::from_be_bytes(len);
        let mut body = Vec::new();
        if (&self.stream).take(len).read_to_end(&mut body)? as u64 != len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok((serde_json::from_slice(&body).map_err(io::Error::other)?, descriptors))
    }

    /// Whether a message has come, without waiting for one.
    pub fn has_message(&self) -> bool {
        rustix::net::recv(&self.stream, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT)
            .is_ok_and(|(len, _)| len > 0)
    }

    pub fn accept(&mut self, format: Format) -> io::Result<()> {
        self.write_all(&[format as u8])
            .inspect(|()| tracing::debug!("hand-over: sent the format {}", format as u8))
    }

    pub fn ack(&mut self, ack: Ack) -> io::Result<()> {
        self.write_all(&[ack as u8]).inspect(|()| tracing::debug!("hand-over: sent {ack:?}"))
    }

    pub fn receive_ack(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.patiently(|mut stream| stream.read_exact(&mut byte)).map(|()| byte[0])
    }

    pub fn expect(&mut self, wanted: Ack) -> io::Result<()> {
        if self.receive_ack()? != wanted as u8 {
            return Err(io::Error::other("the new process answered out of turn"));
        }
        Ok(())
    }

    /// This fails if and only if the other process's write of the ack does, however late that comes.
    pub fn expect_last(&mut self, wanted: Ack) -> io::Result<()> {
        self.expect(wanted).or_else(|error| {
            // What was written before a shutdown can still be read, and nothing can be written after it.
            self.stream.shutdown(Shutdown::Read)?;
            self.expect(wanted).or(Err(error))
        })
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.patiently(|mut stream| stream.write(bytes))?..];
        }
        Ok(())
    }

    fn patiently<T>(&self, mut call: impl FnMut(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        for _ in looks_within(self.patience) {
            match call(&self.stream) {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Channel, Channel) {
        let (old, new) = UnixStream::pair().unwrap();
        let mut old = Channel::new(old);
        old.set_patience(LOOK).unwrap();
        (old, Channel::new(new))
    }

    #[test]
    fn both_ends_agree_on_whether_the_last_ack_was_given() {
        let (mut old, mut new) = pair();
        new.ack(Ack::Serving).unwrap();
        old.expect_last(Ack::Serving).unwrap();

        assert_eq!(old.expect_last(Ack::Serving).unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(is_hang_up(&new.ack(Ack::Serving).unwrap_err()));
    }

    #[test]
    fn a_message_that_is_cut_short_is_a_hang_up() {
        let (old, mut new) = pair();
        old.write_all(&[&9u64.to_be_bytes()[..], b"\"Commit\""].concat()).unwrap();
        drop(old);
        assert!(new.receive().is_err_and(|error| is_hang_up(&error)));
    }
}
