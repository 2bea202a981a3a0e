//! Waiting for a condition.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take. Only a failing test waits it out, so it suits a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(20);

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_for(what, true, condition);
}

/// Polls until `probe` gives `expected`, and otherwise reports what it gave last.
#[track_caller]
pub fn wait_for<T: PartialEq + Debug>(what: &str, expected: T, probe: impl FnMut() -> T) {
    wait_within(PATIENCE, what, expected, probe);
}

#[track_caller]
pub fn wait_within<T: PartialEq + Debug>(
    patience: Duration,
    what: &str,
    expected: T,
    mut probe: impl FnMut() -> T,
) {
    let deadline = Instant::now() + patience;
    loop {
        let seen = probe();
        if seen == expected {
            return;
        }
        assert!(
            Instant::now() < deadline,
            "gave up waiting for {what}: expected {expected:?}, last saw {seen:?}"
        );
        thread::sleep(POLL_INTERVAL);
    }
}
