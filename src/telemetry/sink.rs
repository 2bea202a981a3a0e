//! Writes lines on a thread of its own, so that a stuck file or pipe never stalls traffic.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

/// How long an exit waits for a log that may be stuck.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

enum Message {
    Lines(Vec<u8>),
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct LineSink(SyncSender<Message>);

impl LineSink {
    /// Holds up to `capacity` writes that `output` hasn't taken yet.
    pub fn spawn(
        name: &str,
        capacity: usize,
        mut output: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, messages) = mpsc::sync_channel(capacity);
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            for message in messages {
                match message {
                    Message::Lines(lines) => output(&lines),
                    Message::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// Says whether there was room.
    pub fn push(&self, lines: Vec<u8>) -> bool {
        self.0.try_send(Message::Lines(lines)).is_ok()
    }

    pub fn wait_until_written(&self) {
        let (done, wait) = mpsc::sync_channel(1);
        let deadline = Instant::now() + FLUSH_PATIENCE;
        while self.0.try_send(Message::Flush(done.clone())).is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = wait.recv_timeout(deadline.saturating_duration_since(Instant::now()));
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
