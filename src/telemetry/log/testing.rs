//! For tests of the panic hook, which is global and ends the process.

use std::io::Read;
use std::process::{Command, Stdio};
use std::thread;

const IS_CHILD: &str = "SNIGATE_TEST_IS_CHILD";

/// Runs the calling test again as a child process, which runs `scenario`. Gives the child's exit
/// status and its log, which is read only once it has ended.
pub fn in_child(scenario: impl FnOnce()) -> (Option<i32>, String) {
    if std::env::var_os(IS_CHILD).is_some() {
        scenario();
        std::process::exit(0);
    }
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env(IS_CHILD, "1")
        .env("RUST_BACKTRACE", "0")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let status = child.wait().unwrap();
    let mut log = String::new();
    child.stderr.unwrap().read_to_string(&mut log).unwrap();
    (status.code(), log)
}
