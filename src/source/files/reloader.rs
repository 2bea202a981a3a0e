//! Decides when the files have changed and are whole enough to load.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::listing::{ListedFile, Listing};
use super::snapshot::Snapshot;
use super::watcher::{Change, Watcher};
use super::{Loader, OnError, ServedFiles};
use crate::manifest::diagnostic::Diagnostic;
use crate::source::Sink;
use crate::sys::task::locked;

/// A save is several events, and a tool may save several files: wait for a pause this long...
const QUIET: Duration = Duration::from_millis(20);
/// ...but no longer than this in all.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// Editors save by deleting and creating.
const COMEBACK: Duration = Duration::from_millis(100);
/// Time for the watcher to report a write that began as the files were read.
const WATCHER_LAG: Duration = Duration::from_millis(10);
const STALE_AFTER: Duration = Duration::from_secs(5);
/// With `--on-error skip`, a file that is written for longer is passed over like a broken one.
const SKIPPED_AFTER: Duration = Duration::from_secs(1);
/// For file systems that send no events.
const POLL: Duration = Duration::from_secs(2);

enum Wake {
    Event(notify::Event),
    Reload,
}

#[derive(Clone)]
pub struct ReloadHandle {
    wakes: Sender<Wake>,
    served: Arc<Mutex<ServedFiles>>,
}

impl ReloadHandle {
    /// Asks for a reload now, even of unchanged files.
    pub fn reload(&self) {
        let _ = self.wakes.send(Wake::Reload);
    }

    /// Empty unless bad files are skipped.
    pub fn served_files(&self) -> ServedFiles {
        locked(&self.served).clone()
    }
}

pub struct Reloader {
    loader: Loader,
    watcher: Watcher,
    wakes: Receiver<Wake>,
    served: Arc<Mutex<ServedFiles>>,
    /// What was last offered.
    listing: Listing,
    digest: Option<u64>,
    /// Something happened that the stamps in a listing may not show.
    dirty: bool,
    missing_since: Option<Instant>,
    stalled: bool,
}

enum Attempt {
    Served,
    Refused,
    Unchanged,
    RetryIn(Duration),
}

impl Reloader {
    pub fn new(loader: Loader) -> (Self, ReloadHandle) {
        let (sender, wakes) = mpsc::channel();
        let events = sender.clone();
        let watcher = Watcher::new(move |event| drop(events.send(Wake::Event(event))));
        let reloader = Self {
            loader,
            watcher,
            wakes,
            served: Arc::default(),
            listing: Listing::default(),
            digest: None,
            dirty: true,
            missing_since: None,
            stalled: false,
        };
        let handle = ReloadHandle { wakes: sender, served: reloader.served.clone() };
        (reloader, handle)
    }

    /// Offers the first configuration, and says whether it is served.
    pub fn start(&mut self, sink: &dyn Sink) -> bool {
        loop {
            match self.attempt(sink) {
                Attempt::Served => return true,
                Attempt::Refused | Attempt::Unchanged => return false,
                Attempt::RetryIn(pause) => self.wait(pause),
            }
        }
    }

    /// Offers each change from now on.
    pub fn run(mut self, sink: &dyn Sink) -> ! {
        let mut pause = Duration::ZERO;
        loop {
            self.wait(pause);
            pause = match self.attempt(sink) {
                Attempt::RetryIn(pause) => pause,
                // Something happened while the files were being read.
                _ if self.dirty => QUIET,
                _ => POLL,
            };
        }
    }

    /// Waits out the pause, or until changes have come and settled, or until a reload is asked for.
    fn wait(&mut self, pause: Duration) {
        let mut deadline = Instant::now() + pause;
        let mut first_change = None;
        while let Some(wake) = self.next_wake(deadline) {
            let asked = matches!(wake, Wake::Reload);
            if self.note(wake).is_some() {
                let now = Instant::now();
                deadline = if asked {
                    now
                } else {
                    (now + QUIET).min(*first_change.get_or_insert(now) + LONGEST_WAIT)
                };
            }
        }
    }

    fn next_wake(&self, deadline: Instant) -> Option<Wake> {
        // A flood of events must not hold off the deadline for ever.
        let left = (deadline + LONGEST_WAIT).checked_duration_since(Instant::now())?;
        self.wakes.recv_timeout(left.saturating_sub(LONGEST_WAIT)).ok()
    }

    fn note(&mut self, wake: Wake) -> Option<Change> {
        let change = match wake {
            Wake::Event(event) => self.watcher.note(&event)?,
            Wake::Reload => {
                self.digest = None;
                Change::Other
            }
        };
        self.dirty = true;
        Some(change)
    }

    fn attempt(&mut self, sink: &dyn Sink) -> Attempt {
        let listing = Listing::of(&self.loader.root);
        if !self.dirty && listing == self.listing {
            return Attempt::Unchanged;
        }
        self.dirty = true;
        if self.watcher.follow(&listing) {
            return Attempt::RetryIn(Duration::ZERO);
        }
        if let Some(pause) = self.wait_for_writers(&listing, sink).or_else(|| self.wait_for_removed(&listing))
        {
            return Attempt::RetryIn(pause);
        }
        self.dirty = false;
        let mut snapshot = Snapshot::read(&listing);
        let open: Vec<_> =
            listing.files.iter().filter(|file| self.watcher.open_since(file).is_some()).collect();
        open.iter().for_each(|file| snapshot.withhold(still_written(&file.path)));
        // A file may also have gone between the listing and the reading.
        if self.was_written_meanwhile(&open)
            || (self.dirty && listing.files.iter().any(|file| !file.real.exists()))
        {
            return Attempt::RetryIn(QUIET);
        }
        (self.missing_since, self.stalled) = (None, false);
        // A file that couldn't be read is tried again at each poll.
        self.listing = if snapshot.errors.is_empty() {
            listing
        } else {
            Listing { errors: snapshot.errors.clone(), ..listing }
        };
        let digest = Some(snapshot.digest());
        if std::mem::replace(&mut self.digest, digest) == digest {
            return Attempt::Unchanged;
        }
        let (loaded, files) = self.loader.load_snapshot(snapshot);
        let served = sink.offer(loaded);
        crate::sys::return_free_memory();
        if !served {
            return Attempt::Refused;
        }
        *locked(&self.served) = self.loader.commit(files);
        Attempt::Served
    }

    /// Half a YAML file often parses, so nothing is loaded while one is being written.
    fn wait_for_writers(&mut self, listing: &Listing, sink: &dyn Sink) -> Option<Duration> {
        let (since, path) = listing
            .files
            .iter()
            .filter_map(|file| Some((self.watcher.open_since(file)?, &file.path)))
            .min()?;
        if self.loader.on_error == OnError::Skip {
            return SKIPPED_AFTER.checked_sub(since.elapsed());
        }
        let left = STALE_AFTER.saturating_sub(since.elapsed());
        if left.is_zero() && !std::mem::replace(&mut self.stalled, true) {
            sink.stalled(still_written(path));
            // Even if the content ends up the same, a load must follow to end the staleness.
            self.digest = None;
        }
        Some(if left.is_zero() { POLL } else { left.min(POLL) })
    }

    fn wait_for_removed(&mut self, listing: &Listing) -> Option<Duration> {
        let present: HashSet<_> = listing.files.iter().map(|file| &file.path).collect();
        if self.listing.files.iter().all(|file| present.contains(&file.path)) {
            self.missing_since = None;
            return None;
        }
        COMEBACK.checked_sub(self.missing_since.get_or_insert_with(Instant::now).elapsed())
    }

    fn was_written_meanwhile(&mut self, withheld: &[&ListedFile]) -> bool {
        let deadline = Instant::now() + WATCHER_LAG;
        let mut written = false;
        while let Some(wake) = self.next_wake(deadline) {
            let is_withheld = matches!(&wake, Wake::Event(event) if withheld.iter().any(|file| event.paths.contains(&file.real)));
            written |= self.note(wake) == Some(Change::Write) && !is_withheld;
        }
        written
    }
}

fn still_written(path: &std::path::Path) -> Diagnostic {
    Diagnostic::error("this file is still being written", "it loads once its writer closes it").in_file(path)
}
