//! A child process, and what /proc says about it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use tempfile::TempDir;

use super::wait_until;

/// /proc counts CPU time in hundredths of a second, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

/// Enough of a failing process's log to see the cause.
const LOG_LINES_SHOWN: usize = 100;

/// Killed when dropped. If the test is failing then, its log is printed.
pub struct Process {
    child: Child,
    /// Files, since a full pipe would block the child.
    output: TempDir,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let output = TempDir::new().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        // So that the default state folder is never the real one of whoever runs the tests.
        command.env("XDG_STATE_HOME", output.path()).env_remove("STATE_DIRECTORY");
        // Nor does a request ever go to that person's proxy.
        for name in ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"] {
            if command.get_envs().all(|(set, _)| set != name) {
                command.env_remove(name);
            }
        }
        command.stdin(Stdio::null());
        command.stdout(file("stdout")).stderr(file("stderr"));
        match command.spawn() {
            Ok(child) => Self { child, output },
            Err(error) => panic!("starting {command:?}: {error}"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.written_to("stdout")
    }

    pub fn stderr(&self) -> String {
        self.written_to("stderr")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        // An unoptimised build is slow over the largest files.
        super::wait::wait_within(4 * super::PATIENCE, "the process to exit", false, || self.is_running());
        self.child.wait().unwrap()
    }

    /// Runs `action` while the process is stopped, so that it finds all the effects at once.
    pub fn while_stopped<T>(&self, action: impl FnOnce() -> T) -> T {
        self.signal(Signal::STOP);
        wait_until("every thread to stop", || {
            let mut threads = fs::read_dir(self.proc("task")).unwrap().flatten();
            threads.all(|thread| {
                let status = fs::read_to_string(thread.path().join("status"));
                status.is_ok_and(|status| status.contains("State:\tT"))
            })
        });
        let result = action();
        self.signal(Signal::CONT);
        result
    }

    /// Runs `action` while the process can open no descriptor. Those it has stay open.
    pub fn while_out_of_descriptors<T>(&self, action: impl FnOnce() -> T) -> T {
        let pid = Some(Pid::from_child(&self.child));
        let none = Rlimit { current: Some(0), ..getrlimit(Resource::Nofile) };
        let usual = prlimit(pid, Resource::Nofile, none).unwrap();
        let result = action();
        prlimit(pid, Resource::Nofile, usual).unwrap();
        result
    }

    /// User and system time together.
    pub fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(self.proc("stat")).unwrap();
        let (_, after_name) = stat.rsplit_once(')').unwrap();
        let times = after_name.split_whitespace().skip(11).take(2);
        TICK * times.map(|ticks| ticks.parse::<u32>().unwrap()).sum()
    }

    /// How many open descriptors are of `kind`: `socket` or `pipe`.
    pub fn descriptors(&self, kind: &str) -> usize {
        let entries = fs::read_dir(self.proc("fd")).unwrap().flatten();
        entries
            .filter_map(|entry| fs::read_link(entry.path()).ok())
            .filter(|target| target.to_string_lossy().starts_with(kind))
            .count()
    }

    /// The path of one of this process's files in /proc.
    pub fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.child.id()).into()
    }

    fn written_to(&self, name: &str) -> String {
        let bytes = fs::read(self.output.path().join(name)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.stderr();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
            eprintln!("log of process {}:\n{}", self.child.id(), tail.join("\n"));
        }
    }
}

/// Whichever process the pid file names, which isn't our child after an upgrade.
pub struct Main(pub PathBuf);

impl Main {
    pub fn pid(&self) -> Option<i32> {
        fs::read_to_string(&self.0).ok()?.trim().parse().ok()
    }

    pub fn signal(&self, signal: Signal) {
        self.pid().and_then(Pid::from_raw).into_iter().for_each(|pid| _ = kill_process(pid, signal));
    }

    pub fn upgrade(&self) {
        wait_until("a pid file", || self.pid().is_some());
        let old = self.pid();
        self.signal(Signal::USR2);
        wait_until("a new process", || self.pid() != old);
    }
}

impl Drop for Main {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
