//! A panic ends the process, so that its supervisor restarts it.
//!
//! Otherwise only the thread or the task would end, and the gateway would stay ready without its
//! reloads, renewals or health checks. Work that nothing else depends on can opt out.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::time::Duration;
use std::{io, process, thread};

use tracing::field::display;

use super::throttle::throttled;
use super::{Format, Level, subscriber};
use crate::telemetry::sink::LineSink;

/// What any Rust program exits with when its main thread panics.
pub(super) const EXIT_STATUS: i32 = 101;
/// How long the exit waits for a standard error that nobody reads. It outlasts a flush of the queue.
const EXIT_DEADLINE: Duration = Duration::from_secs(2);

thread_local! {
    static RECOVERABLE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`. If it panics, that is logged, the process goes on, and the result is `None`.
pub fn recover<T>(work: impl FnOnce() -> T) -> Option<T> {
    let before = RECOVERABLE.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    RECOVERABLE.set(before);
    result.ok()
}

/// Lets the process outlive every panic on this thread, whose owner must catch them.
pub fn recover_on_this_thread() {
    RECOVERABLE.set(true);
}

pub(super) fn install_hook(format: Format, queue: LineSink) {
    panic::set_hook(Box::new(move |info| {
        if RECOVERABLE.get() {
            let cause = info.payload_as_str();
            let location = info.location().map(display);
            throttled!(error, cause, location, "a request has failed by a panic; this is a bug in snigate");
        } else {
            log_and_exit(info, format, &queue);
        }
    }));
}

fn log_and_exit(info: &PanicHookInfo<'_>, format: Format, queue: &LineSink) -> ! {
    // Writing to standard error can block for ever, and the process must end even then.
    let _ = thread::Builder::new().spawn(|| {
        thread::sleep(EXIT_DEADLINE);
        process::exit(EXIT_STATUS)
    });
    queue.wait_until_written();
    // This line bypasses the queue, which may be full, or whose thread may be the one that panicked.
    tracing::subscriber::with_default(subscriber(Level::Error, format, io::stderr), || {
        let thread = thread::current();
        let backtrace = Backtrace::capture();
        tracing::error!(
            thread = thread.name(),
            cause = info.payload_as_str(),
            location = info.location().map(display),
            backtrace = (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string()),
            "exiting after a panic; this is a bug in snigate"
        );
    });
    process::exit(EXIT_STATUS)
}
