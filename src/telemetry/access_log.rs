//! The access log: one JSON object for each connection.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::log::throttled;
use super::sink::LineSink;
use super::{Record, Stats};

/// A worker hands its lines over when it has this much, or when the first is this old.
const BATCH_BYTES: usize = 32 * 1024;
const BATCH_AGE: Duration = Duration::from_millis(50);
/// How much may wait for a slow disk.
const QUEUED_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct AccessLog {
    sink: LineSink,
    reopen: Arc<AtomicBool>,
    stats: Arc<Stats>,
}

impl AccessLog {
    /// `-` is standard output.
    pub fn open(path: &Path, stats: Arc<Stats>) -> io::Result<Self> {
        let reopen = Arc::new(AtomicBool::new(false));
        let mut output = LogFile { path: path.to_owned(), file: None, is_torn: false };
        // A FIFO opens only once it has a reader, which the log's own thread can wait for.
        if !path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) {
            output.write(&mut &[][..], true)?;
        }
        let asked = reopen.clone();
        let counts = stats.clone();
        let sink = LineSink::spawn("access-log", QUEUED_BYTES, move |mut lines| {
            if let Err(error) = output.write(&mut lines, asked.swap(false, Relaxed)) {
                counts.access_log_dropped.fetch_add(count_lines(lines), Relaxed);
                throttled!(warn, path = ?output.path, %error, "can't write the access log");
            }
        })?;
        Ok(Self { sink, reopen, stats })
    }

    pub fn reopen(&self) {
        self.reopen.store(true, Relaxed);
        self.sink.push(Vec::new());
    }

    pub fn wait_until_written(&self) {
        self.sink.wait_until_written();
    }

    pub fn batch(&self) -> Batch {
        Batch { log: self.clone(), lines: Vec::new(), due: None }
    }
}

/// One worker's lines.
pub struct Batch {
    log: AccessLog,
    lines: Vec<u8>,
    /// When to [`flush`](Self::flush).
    pub due: Option<Instant>,
}

impl Batch {
    pub fn add(&mut self, record: &Record, now: Instant) {
        self.due.get_or_insert(now + BATCH_AGE);
        // Writing to memory can't fail.
        let _ = serde_json::to_writer(&mut self.lines, record);
        self.lines.push(b'\n');
        if self.lines.len() >= BATCH_BYTES {
            self.flush();
        }
    }

    /// Never waits: with no room, the lines are dropped and counted.
    pub fn flush(&mut self) {
        if self.due.take().is_some() && !self.log.sink.push(self.lines.clone()) {
            self.log.stats.access_log_dropped.fetch_add(count_lines(&self.lines), Relaxed);
        }
        self.lines.clear();
    }
}

struct LogFile {
    path: PathBuf,
    file: Option<File>,
    /// The file ends in the middle of a line.
    is_torn: bool,
}

impl LogFile {
    /// After an error, `lines` holds those that the file doesn't have whole.
    fn write(&mut self, lines: &mut &[u8], reopen: bool) -> io::Result<()> {
        if reopen || self.file.is_none() {
            match open(&self.path) {
                Ok(file) => self.file = Some(file),
                Err(error) if self.file.is_none() => return Err(error),
                Err(error) => {
                    tracing::warn!(path = ?self.path, %error, "can't reopen the access log; the old file stays in use")
                }
            }
        }
        let Some(file) = &mut self.file else { return Ok(()) };
        if self.is_torn {
            file.write_all(b"\n")?;
            self.is_torn = false;
        }
        let mut written = 0;
        while written < lines.len() {
            match file.write(&lines[written..]) {
                Ok(len @ 1..) => written += len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                failed => {
                    let whole =
                        lines[..written].iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
                    self.is_torn = written > whole && take_back(file, written - whole).is_err();
                    *lines = &lines[whole..];
                    return Err(failed.err().unwrap_or(io::ErrorKind::WriteZero.into()));
                }
            }
        }
        Ok(())
    }
}

/// Removes the last `len` bytes that were written, unless somebody else has written after them.
fn take_back(file: &mut File, len: usize) -> io::Result<()> {
    let end = file.stream_position()?;
    let is_last = file.metadata()?.len() == end;
    let start = end.checked_sub(len as u64).filter(|_| is_last).ok_or(io::ErrorKind::Unsupported)?;
    file.set_len(start)?;
    file.seek(SeekFrom::Start(start)).map(drop)
}

/// `/dev/stdout` can't be opened again where it is a socket, as under systemd, or another user's pipe.
fn open(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return io::stdout().as_fd().try_clone_to_owned().map(File::from);
    }
    File::options().append(true).create(true).open(path).or_else(|error| {
        let identity = |file: io::Result<std::fs::Metadata>| file.map(|file| (file.dev(), file.ino())).ok();
        let streams = [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
        let mut streams = streams.into_iter().flatten().map(File::from);
        let wanted = identity(path.metadata());
        streams.find(|stream| wanted.is_some() && identity(stream.metadata()) == wanted).ok_or(error)
    })
}

fn count_lines(lines: &[u8]) -> u64 {
    lines.iter().filter(|&&byte| byte == b'\n').count() as u64
}
