//! Starts the binary that is now on disk, and waits for it to take over.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use rustix::process::{Pid, Signal, kill_process};
use socket2::Socket;
use tokio::io::AsyncReadExt;

use super::variables::{FILES_VARIABLE, READY_VARIABLE, SOCKETS_VARIABLE, ServedFiles};
use crate::sys;

/// Enough to load the largest configuration on a slow machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// The path that this program was started by, with links unresolved: a release may repoint one.
pub fn own_program() -> io::Result<PathBuf> {
    let (running, called) = (env::current_exe()?, PathBuf::from(env::args_os().next().unwrap_or_default()));
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(&called))
        .collect::<Vec<_>>();
    let is_running = |path: &&PathBuf| {
        path.canonicalize().is_ok_and(|real| running.canonicalize().is_ok_and(|running| running == real))
    };
    [called].iter().chain(&on_path).find(is_running).map_or(Ok(running.clone()), std::path::absolute)
}

/// A new process that hasn't taken over yet. Dropping it stops the process.
pub struct Successor {
    child: Option<tokio::process::Child>,
    ready: tokio::net::UnixStream,
    deadline: tokio::time::Instant,
}

impl Successor {
    /// It gets this process's arguments and environment, and `variables` besides.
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
        ours.set_nonblocking(true)?;
        let ready = tokio::net::UnixStream::from_std(ours)?;
        let fds: Vec<_> = sockets.iter().map(|socket| socket.as_raw_fd()).collect();
        let mut command = Command::new(program);
        command.args(env::args_os().skip(1)).envs(variables.iter().cloned());
        command.env(SOCKETS_VARIABLE, fds.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
        command.env(READY_VARIABLE, theirs.as_raw_fd().to_string());
        let files = (!files.is_empty()).then(|| write_down(files)).transpose()?;
        let files_fd = files.as_ref().map(AsRawFd::as_raw_fd);
        command.env(FILES_VARIABLE, files_fd.map(|fd| fd.to_string()).unwrap_or_default());
        sys::bequeath(&mut command, fds.into_iter().chain([theirs.as_raw_fd()]).chain(files_fd).collect());
        let child = tokio::process::Command::from(command).spawn()?;
        Ok(Self { child: Some(child), ready, deadline: tokio::time::Instant::now() + PATIENCE })
    }

    /// Gives its process id once it is serving. Safe to cancel and call again.
    pub async fn taken_over(&mut self) -> io::Result<u32> {
        let answer = tokio::time::timeout_at(self.deadline, self.ready.read_u8()).await;
        if let Ok(Ok(_)) = answer {
            return Ok(self.child.take().and_then(|child| child.id()).unwrap_or_default());
        }
        let Some(child) = &mut self.child else { return Err(io::ErrorKind::NotFound.into()) };
        // Its end of the socket closes just before it says why, so it gets a moment for that.
        let status = tokio::time::timeout(Duration::from_secs(2), child.wait()).await;
        let _ = child.start_kill();
        Err(io::Error::other(match status {
            Ok(status) => format!("the new process ended with {}", status?),
            Err(_) => format!("the new process wasn't ready within {PATIENCE:?}"),
        }))
    }
}

fn write_down(files: &ServedFiles) -> io::Result<File> {
    let text = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
    let pairs: Vec<_> = files
        .iter()
        .map(|(path, content)| (text(path.as_os_str().as_encoded_bytes()), text(content)))
        .collect();
    let mut file = anonymous_file()?;
    file.write_all(&serde_json::to_vec(&pairs)?)?;
    file.rewind().map(|()| file)
}

/// In memory where that can be had, since a hardened service may have nowhere to write.
fn anonymous_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::memfd_create("snigate-files", rustix::fs::MemfdFlags::CLOEXEC)?.into());
    #[cfg(not(target_os = "linux"))]
    tempfile::tempfile()
}

impl Drop for Successor {
    fn drop(&mut self) {
        if let Some(pid) = self.child.as_ref().and_then(|child| Pid::from_raw(child.id()? as i32)) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}
