//! Commands that run to their end.

use std::env;
use std::fmt::{self, Display};
use std::process::Command;

use super::Process;

pub const BINARY: &str = env!("CARGO_BIN_EXE_snigate");

/// The binary under test, deaf to the `SNIGATE_*` variables of whoever runs the tests.
pub fn snigate() -> Command {
    without_settings(Command::new(BINARY))
}

/// Like [`snigate`], started by a shell that first runs `ulimit` with `limits`.
pub fn snigate_under_ulimit(limits: &str) -> Command {
    let mut shell = without_settings(Command::new("sh"));
    let script = format!(r#"ulimit {limits} && exec "$0" "$@""#);
    shell.args(["-c", &script, BINARY]);
    shell
}

/// For a server that refuses to run as root: under root it runs as `nobody`.
pub fn unprivileged(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    if rustix::process::geteuid().is_root() {
        std::os::unix::process::CommandExt::uid(&mut command, 65534);
    }
    command
}

fn without_settings(mut command: Command) -> Command {
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("SNIGATE_") {
            command.env_remove(name);
        }
    }
    command
}

#[track_caller]
pub fn run(command: &mut Command) -> Output {
    let mut process = Process::spawn(command);
    Output { code: process.wait().code(), stdout: process.stdout(), stderr: process.stderr() }
}

/// What a command left behind. The checks chain, and show all of it when they fail.
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Output {
    fn from(ended: std::process::Output) -> Self {
        let [stdout, stderr] =
            [ended.stdout, ended.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        Self { code: ended.status.code(), stdout, stderr }
    }
}

impl Output {
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == Some(code), "expected exit {code}\n{self}");
        self
    }

    /// Checks standard output.
    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "no {text:?} on stdout\n{self}");
        self
    }

    /// Checks standard error.
    #[track_caller]
    pub fn reports(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} on stderr\n{self}");
        self
    }

    /// Checks the messages and their help on standard error, in any case. Quoted source doesn't count.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        let is_source = |line: &str| {
            let gutter = |c: char| c == ' ' || c.is_ascii_digit();
            line.trim_start_matches(gutter).starts_with('|')
        };
        let mut prose = self.stderr.lines().filter(|line| !is_source(line));
        let said = prose.any(|line| line.to_lowercase().contains(&text.to_lowercase()));
        assert!(said, "no message says {text:?}\n{self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("stdout is not JSON: {error}\n{self}"),
        }
    }
}

impl Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "exit: {:?}", self.code)?;
        writeln!(formatter, "stdout:\n{:.4000}", self.stdout)?;
        writeln!(formatter, "stderr:\n{:.4000}", self.stderr)
    }
}
