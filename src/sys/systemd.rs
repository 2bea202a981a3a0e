//! Tells the service manager how the process is.

use std::ffi::{OsStr, OsString};
use std::io::{self, IoSlice, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

/// The hidden command that a [`StandIn`] runs, which is [`StandIn::run`].
pub const STAND_IN_COMMAND: &str = "stand-in";
const PARENT_POLL: Duration = Duration::from_millis(20);

/// Does nothing unless systemd started the process.
pub fn notify_ready() {
    // After an upgrade the main process is a new one.
    notify(&format!("MAINPID={}\nREADY=1\n", std::process::id()), None);
}

pub fn notify_stopping() {
    notify("STOPPING=1\n", None);
}

/// An idle child that makes systemd wait for the drain of a process that an upgrade has started.
///
/// Such a process has to name itself the main one before the old one exits, and so while it is that one's child. At a
/// stop, systemd waits for no main process that wasn't its own child when it was named, and it looks again only when
/// another is named. So once the old process has gone, this one names the stand-in, and then itself. Until then the
/// stand-in is one more process in the service, which makes systemd wait for them all.
pub struct StandIn {
    child: Child,
    /// The child exits when every copy of this is closed.
    lifeline: PipeWriter,
    old_pid: u32,
}

impl StandIn {
    /// `None` unless systemd started the service.
    pub fn spawn(old_pid: u32) -> io::Result<Option<Self>> {
        if manager().is_none() {
            return Ok(None);
        }
        let (input, lifeline) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("snigate").arg(STAND_IN_COMMAND).stdin(input).stdout(Stdio::null());
        Ok(Some(Self { child: command.spawn()?, lifeline, old_pid }))
    }

    /// All that the child does.
    pub fn run() {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
    }

    /// Ends when the old process has exited, which makes this one systemd's child.
    pub async fn old_process_gone(&self) {
        while parent_id() == self.old_pid {
            tokio::time::sleep(PARENT_POLL).await;
        }
    }

    /// Has systemd look at this process again. Call it after [`Self::old_process_gone`], and never during an upgrade.
    pub fn finish(self) {
        let Self { mut child, lifeline, .. } = self;
        notify(&format!("MAINPID={}\n", child.id()), None);
        notify_ready();
        // systemd closes this descriptor when it has dealt with the messages before, so the child lives until then.
        notify("BARRIER=1", Some(lifeline.as_fd()));
        tokio::task::spawn_blocking(move || child.wait());
    }
}

fn manager() -> Option<OsString> {
    std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty())
}

fn notify(state: &str, descriptor: Option<BorrowedFd<'_>>) {
    let Some(socket) = manager() else { return };
    if let Err(error) = send(&socket, state, descriptor.as_slice()) {
        tracing::warn!(?socket, %error, "can't reach the service manager at NOTIFY_SOCKET");
    }
}

/// The sd-notify crate can't reach an abstract socket, which container managers use.
fn send(to: &OsStr, state: &str, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let address = match to.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(to)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(&address)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    sendmsg(&socket, &[IoSlice::new(state.as_bytes())], &mut control, SendFlags::empty())?;
    Ok(())
}
