//! Starts the binary that is now on disk, with the listening sockets and a channel to this process.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, io};

use rustix::fs::{MemfdFlags, memfd_create};
use socket2::Socket;

use super::channel::Channel;
use super::format::{FORMAT, Message};
use super::variables::{FILES_VARIABLE, READY_VARIABLE, SOCKETS_VARIABLE, ServedFiles};
use crate::sys;

/// A new process that fails closes the channel just before it logs why, so it gets this long before it is killed.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// The path that this program was started by, with links unresolved: a release may repoint one.
pub fn own_program() -> io::Result<PathBuf> {
    let running = env::current_exe()?;
    let called = PathBuf::from(env::args_os().next().unwrap_or_default());
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(&called))
        .collect::<Vec<_>>();
    let is_running = |path: &&PathBuf| {
        path.canonicalize().is_ok_and(|real| running.canonicalize().is_ok_and(|running| running == real))
    };
    [called].iter().chain(&on_path).find(is_running).map_or(Ok(running.clone()), std::path::absolute)
}

/// A new process that hasn't taken over yet.
pub struct Successor {
    child: Child,
    pub channel: Channel,
}

impl Successor {
    /// The new process gets this process's arguments and environment, and `variables` besides.
    pub fn start(
        program: &Path,
        sockets: &[&Socket],
        files: &ServedFiles,
        variables: &[(&str, String)],
    ) -> io::Result<Self> {
        if std::process::id() == 1 {
            return Err(io::Error::other(
                "this is process 1, whose exit would end the container; replace the container instead",
            ));
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = Channel(ours);
        channel.send(&Message::Offer { formats: vec![FORMAT] }, &[])?;
        let fds: Vec<_> = sockets.iter().map(|socket| socket.as_raw_fd()).collect();
        let mut command = Command::new(program);
        command.args(env::args_os().skip(1)).envs(variables.iter().cloned());
        command.env(SOCKETS_VARIABLE, fds.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
        command.env(READY_VARIABLE, theirs.as_raw_fd().to_string());
        let files = (!files.is_empty()).then(|| write_files(files)).transpose()?;
        let files_fd = files.as_ref().map(AsRawFd::as_raw_fd);
        command.env(FILES_VARIABLE, files_fd.map(|fd| fd.to_string()).unwrap_or_default());
        sys::pass_descriptors(
            &mut command,
            fds.into_iter().chain([theirs.as_raw_fd()]).chain(files_fd).collect(),
        );
        Ok(Self { child: command.spawn()?, channel })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Ends the process, and says in other words what `error` on the channel means.
    pub fn give_up(&mut self, error: io::Error) -> io::Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        let has_left = matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        let since = Instant::now();
        while has_left && since.elapsed() < EXIT_GRACE && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = self.child.kill();
        match self.child.wait() {
            Ok(status) if has_left => io::Error::other(format!("the new process ended with {status}")),
            _ if matches!(error.kind(), TimedOut | WouldBlock) => {
                io::Error::other("the new process didn't answer in time")
            }
            _ => error,
        }
    }
}

fn write_files(files: &ServedFiles) -> io::Result<File> {
    let text = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
    let pairs: Vec<_> = files
        .iter()
        .map(|(path, content)| (text(path.as_os_str().as_encoded_bytes()), text(content)))
        .collect();
    // The file is in memory, since a hardened service may have nowhere to write.
    let mut file = File::from(memfd_create("snigate-files", MemfdFlags::CLOEXEC)?);
    file.write_all(&serde_json::to_vec(&pairs)?)?;
    file.rewind().map(|()| file)
}
