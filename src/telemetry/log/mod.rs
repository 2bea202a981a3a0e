//! The gateway's own log, on standard error.

pub mod panic;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod throttle;

use std::io::{self, Write};

use tracing::Subscriber;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::util::SubscriberInitExt;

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

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Level {
    Error,
    Warn,
    Info,
    /// Also what the libraries say
    Debug,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn subscriber(
    level: Level,
    format: Format,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    // The libraries' messages aren't throttled, and ours say what matters.
    let (ours, libraries) = match level {
        Level::Error => (LevelFilter::ERROR, LevelFilter::OFF),
        Level::Warn => (LevelFilter::WARN, LevelFilter::OFF),
        Level::Info => (LevelFilter::INFO, LevelFilter::OFF),
        Level::Debug => (LevelFilter::DEBUG, LevelFilter::DEBUG),
    };
    let filter = Targets::new().with_target("snigate", ours).with_default(libraries);
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter)
}
