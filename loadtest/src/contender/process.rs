//! A proxy's process: pinned to its core, and never outliving the load test.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};

use crate::host::{self, namespace};

/// Enough for a debug build to load a very large table.
const STARTUP: Duration = Duration::from_secs(120);

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// A command that runs `program` on `core`, beside the load.
    pub fn command(program: &Path, core: usize) -> Result<Command> {
        Self::command_at(Ipv4Addr::LOCALHOST.into(), program, core)
    }

    /// A command that runs `program` on `core` of the host that [`free_addresses`] has given, by way of [`Launch`].
    pub fn command_at(host: IpAddr, program: &Path, core: usize) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["launch", &std::process::id().to_string(), &host.to_string(), &core.to_string(), "--"]);
        command.arg(program);
        Ok(command)
    }

    /// Starts `command`, with its output going to a file in `folder`, and waits until `is_ready`.
    pub fn start(mut command: Command, folder: &Path, is_ready: impl Fn() -> bool) -> Result<Self> {
        let log = folder.join("output.log");
        let file = File::create(&log)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn()?;
        let mut process = Self { child, log };
        let deadline = Instant::now() + STARTUP;
        while !is_ready() {
            if let Some(status) = process.child.try_wait()? {
                bail!("it ended with {status}{}", process.last_words());
            }
            ensure!(Instant::now() < deadline, "not ready after {STARTUP:?}{}", process.last_words());
            thread::sleep(Duration::from_millis(10));
        }
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The end of its output, to append to an error. Empty if it wrote nothing.
    pub fn last_words(&self) -> String {
        let bytes = fs::read(&self.log).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(10)..].iter().flat_map(|line| ["\n  | ", line]).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The step between fork and exec, as a program of its own because that needs no unsafe code.
#[derive(clap::Args)]
pub struct Launch {
    parent: i32,
    host: IpAddr,
    core: usize,
    program: PathBuf,
    arguments: Vec<OsString>,
}

impl Launch {
    pub fn exec(self) -> Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(getppid() == Pid::from_raw(self.parent), "the load test has already ended");
        host::pin(self.core)?;
        namespace::join(self.host)?;
        let error = Command::new(&self.program).args(self.arguments).exec();
        Err(error).with_context(|| format!("can't run {}", self.program.display()))
    }
}

/// Addresses for a new proxy, all different, that were free a moment ago.
pub fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let find = || {
        let host = namespace::new_host()?;
        namespace::join(host)?;
        let mut addresses = [SocketAddr::new(host, 0); N];
        let mut held = Vec::new();
        for address in &mut addresses {
            let listener = TcpListener::bind(*address)?;
            *address = listener.local_addr()?;
            held.push(listener);
        }
        Ok(addresses)
    };
    thread::scope(|scope| scope.spawn(find).join().expect("the search for a port panicked"))
}

/// The first line that `program flag` prints, on either stream.
pub fn version(program: &Path, flag: &str) -> Option<String> {
    let output = Command::new(program).arg(flag).output().ok()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat()).ok()?;
    let line = text.lines().next()?;
    Some(line.split(" - http").next()?.trim().to_owned())
}
