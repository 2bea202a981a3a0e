//! Both ends of an upgrade's start: the old process runs the binary on disk, and the new one claims what it is passed.
//!
//! The variables here go from one version to the next, so they may never change their meaning.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use socket2::{Socket, Type};

use super::channel::{Channel, is_hang_up};
use super::format::{Format, Message};
use crate::dataplane::listen;
use crate::model::ListenAddr;
use crate::net::bind::{BindError, bind};
use crate::sys;

/// A new process that fails may close the channel before it logs why, so it gets this long before it is killed.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// The listening sockets, as descriptor numbers between commas.
const SOCKETS_VARIABLE: &str = "SNIGATE_UPGRADE_SOCKETS";
/// The socket between the two processes.
const READY_VARIABLE: &str = "SNIGATE_UPGRADE_READY";
/// A file with the manifests being served: JSON pairs of a path and a
/// content, each byte of both as the character of that number.
const FILES_VARIABLE: &str = "SNIGATE_UPGRADE_FILES";
/// The content of each file that is being served.
pub type ServedFiles = Vec<(Arc<Path>, Arc<[u8]>)>;

/// The path that this program was started by, with links unresolved: a release may repoint one.
pub fn own_program() -> io::Result<PathBuf> {
    let running = env::current_exe()?;
    let called = PathBuf::from(env::args_os().next().unwrap_or_default());
    let folders = env::var_os("PATH").unwrap_or_default();
    let on_path: Vec<_> = env::split_paths(&folders).map(|folder| folder.join(&called)).collect();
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
            let why = "this is process 1, whose exit would end the container; replace the container instead";
            return Err(io::Error::other(why));
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = Channel::new(ours);
        channel.send(&Message::Offer { formats: Format::ALL.map(|format| format as u8).into() }, &[])?;
        let fds: Vec<_> = sockets.iter().map(|socket| socket.as_raw_fd()).collect();
        let mut command = Command::new(program);
        command.args(env::args_os().skip(1)).envs(variables.iter().cloned());
        command.env(SOCKETS_VARIABLE, fds.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
        command.env(READY_VARIABLE, theirs.as_raw_fd().to_string());
        let files = (!files.is_empty()).then(|| write_files(files)).transpose()?;
        let files_fd = files.as_ref().map(AsRawFd::as_raw_fd);
        command.env(FILES_VARIABLE, files_fd.map(|fd| fd.to_string()).unwrap_or_default());
        let passed = fds.into_iter().chain([theirs.as_raw_fd()]).chain(files_fd).collect();
        sys::pass_descriptors(&mut command, passed);
        Ok(Self { child: command.spawn()?, channel })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Ends the process, and says in other words what `error` on the channel means.
    pub fn give_up(&mut self, error: io::Error) -> io::Error {
        let has_left = is_hang_up(&error);
        let since = Instant::now();
        while has_left && since.elapsed() < EXIT_GRACE && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = self.child.kill();
        match self.child.wait() {
            Ok(status) if has_left => io::Error::other(format!("the new process ended with {status}")),
            _ if error.kind() == io::ErrorKind::TimedOut => {
                io::Error::other("the new process didn't answer in time")
            }
            _ => error,
        }
    }
}

/// What this process was started with: by systemd's socket activation, or by an upgrade.
#[derive(Default)]
pub struct Inheritance {
    pub sockets: Vec<(ListenAddr, Socket)>,
    /// The UDP sockets.
    pub ports: Vec<(ListenAddr, Socket)>,
    pub files: ServedFiles,
    pub predecessor: Option<Channel>,
}

impl Inheritance {
    /// Must come before the process opens anything, which could take the number of a descriptor that was not passed.
    pub fn claim() -> io::Result<Self> {
        let numbers = |variable| -> BTreeSet<RawFd> {
            let list = std::env::var(variable).unwrap_or_default();
            list.split(',').filter_map(|number| number.parse().ok()).collect()
        };
        let ready = numbers(READY_VARIABLE).pop_first();
        if ready.is_some() {
            sys::own_socket::note_predecessor();
        }
        let fds =
            if ready.is_some() { numbers(SOCKETS_VARIABLE) } else { sd_notify::listen_fds()?.collect() };
        let adopt = |fd| {
            let socket = Socket::from(sys::adopt(fd)?);
            Ok((listen::address_of(&socket)?, socket))
        };
        let all: Vec<_> =
            fds.into_iter().filter(|fd| Some(*fd) != ready).map(adopt).collect::<io::Result<_>>()?;
        let (ports, sockets) =
            all.into_iter().partition(|(_, socket)| socket.r#type().is_ok_and(|kind| kind == Type::DGRAM));
        let files = ready.and(numbers(FILES_VARIABLE).pop_first()).map_or(Ok(Vec::new()), read_files)?;
        let predecessor = ready.map(sys::adopt).transpose()?.map(|fd| Channel::new(fd.into()));
        Ok(Self { sockets, ports, files, predecessor })
    }

    pub fn is_upgrade(&self) -> bool {
        self.predecessor.is_some()
    }

    /// The inherited socket of this address, or else a new one.
    pub fn take_or_bind(&mut self, addr: ListenAddr) -> Result<Socket, BindError> {
        match self.sockets.iter().position(|(inherited, _)| listen::is_socket_for(*inherited, addr)) {
            Some(at) => Ok(self.sockets.remove(at).1),
            None => bind(addr, false, |_| Ok(())).map_err(|error| BindError {
                addr,
                cause: listen::blame_overlap(error, addr, self.sockets.iter().map(|(held, _)| *held)),
            }),
        }
    }
}

fn write_files(files: &ServedFiles) -> io::Result<File> {
    let text = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
    let name = |path: &Path| text(path.as_os_str().as_encoded_bytes());
    let pairs: Vec<_> = files.iter().map(|(path, content)| (name(path), text(content))).collect();
    // The file is in memory, since a hardened service may have nowhere to write.
    let mut file = File::from(memfd_create("snigate-files", MemfdFlags::CLOEXEC)?);
    file.write_all(&serde_json::to_vec(&pairs)?)?;
    file.rewind().map(|()| file)
}

fn read_files(fd: RawFd) -> io::Result<ServedFiles> {
    let pairs: Vec<(String, String)> =
        serde_json::from_reader(io::BufReader::new(File::from(sys::adopt(fd)?)))?;
    let bytes = |text: String| text.chars().map(|c| c as u8).collect::<Vec<_>>();
    let path = |text| PathBuf::from(OsString::from_vec(bytes(text)));
    Ok(pairs.into_iter().map(|(name, content)| (path(name).into(), bytes(content).into())).collect())
}
