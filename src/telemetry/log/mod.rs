//! The gateway's own log, on standard error.

pub mod panic;
mod subscriber;
#[cfg(test)]
pub mod testing;
mod throttle;

use std::io::{self, Write};

use tracing_subscriber::util::SubscriberInitExt;

use self::subscriber::subscriber;
pub use self::subscriber::{Format, Level};
pub use self::throttle::Throttle;
pub(crate) use self::throttle::throttled;
use super::sink::LineSink;

const QUEUED_BYTES: usize = 1 << 20;

/// Writes out what is queued when dropped.
pub struct LogGuard(LineSink);

impl Drop for LogGuard {
    fn drop(&mut self) {
        self.0.wait_until_written();
    }
}

/// Starts the log. From then on a panic is logged, and ends the process.
pub fn start(level: Level, format: Format) -> io::Result<LogGuard> {
    let sink = LineSink::spawn("log", QUEUED_BYTES, |line| drop(io::stderr().write_all(line)))?;
    let writer = sink.clone();
    subscriber(level, format, move || writer.clone()).try_init().map_err(io::Error::other)?;
    panic::install_hook(format, sink.clone());
    Ok(LogGuard(sink))
}

#[cfg(test)]
mod tests;
