//! Writes lines on a thread of its own, so that a stuck file or pipe never stalls traffic.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

/// How long an exit waits for a log that may be stuck.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum SinkMessage {
    Lines(Vec<u8>),
    Flush(Sender<()>),
}

#[derive(Clone)]
pub struct LineSink {
    messages: Sender<SinkMessage>,
    /// How many more bytes may wait.
    room: Arc<AtomicUsize>,
}

impl LineSink {
    /// Holds up to `capacity` bytes that `output` hasn't taken yet.
    pub fn spawn(
        name: &str,
        capacity: usize,
        mut output: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<Self> {
        let (messages, queue) = mpsc::channel();
        let sink = Self { messages, room: Arc::new(capacity.into()) };
        let room = sink.room.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            for message in queue {
                match message {
                    SinkMessage::Lines(lines) => {
                        output(&lines);
                        room.fetch_add(lines.len(), Relaxed);
                    }
                    SinkMessage::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(sink)
    }

    /// Says whether there was room.
    pub fn push(&self, lines: Vec<u8>) -> bool {
        self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(lines.len())).is_ok()
            && self.messages.send(SinkMessage::Lines(lines)).is_ok()
    }

    pub fn wait_until_written(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.messages.send(SinkMessage::Flush(done));
        let _ = wait.recv_timeout(FLUSH_TIMEOUT);
    }
}

impl Write for LineSink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
