//! Lets the new process of an upgrade watch the old one, and kill it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use socket2::SockRef;

use super::channel::Channel;
use crate::sys::task::within;
use crate::sys::{self, own_socket};

pub struct OldProcess {
    pub pid: u32,
    /// Unlike the pid, this can never come to name another process. `SRCH` if it had ended already.
    /// After any other error, as from a kernel before 5.3, the process is never known to have ended.
    pidfd: Result<OwnedFd, Errno>,
    /// It has an event once the process has ended.
    exit: Poll,
}

impl OldProcess {
    /// The process that made the channel. It isn't the parent if it has died, or if a script stands between the two.
    pub fn at_other_end(channel: &Channel) -> io::Result<Self> {
        let pid = own_socket::peer_pid(&SockRef::from(&channel.stream))?;
        let pidfd = Pid::from_raw(pid as i32)
            .ok_or(Errno::INVAL)
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let exit = Poll::new()?;
        if let Ok(pidfd) = &pidfd {
            exit.registry().register(&mut SourceFd(&pidfd.as_raw_fd()), Token(0), Interest::READABLE)?;
        }
        Ok(Self { pid, pidfd, exit })
    }

    pub fn can_be_killed(&self) -> bool {
        self.pidfd.is_ok()
    }

    pub fn kill(&self) {
        if let Ok(pidfd) = &self.pidfd {
            // This process inherited the old one's user, so the call fails only if that process has ended.
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }

    pub async fn ends_within(&self, patience: Duration) -> bool {
        match &self.pidfd {
            Ok(_) => within(patience, sys::has_events(&self.exit)).await.is_ok(),
            Err(errno) => *errno == Errno::SRCH,
        }
    }

    /// A process that stalls on its way out would keep the lock on the state folder.
    pub async fn kill_unless_it_ends(self, patience: Duration) {
        if self.can_be_killed() && !self.ends_within(patience).await {
            tracing::warn!(pid = self.pid, "the old process hasn't exited; killing it");
            self.kill();
        }
    }
}
