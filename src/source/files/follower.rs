//! Decides when the files have changed and are whole enough to load.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use tokio::sync::oneshot;

use super::listing::{ListedFile, Listing};
use super::reader::{OnError, Reader, Snapshot, read_bytes};
use super::watcher::{Change, Watcher};
use crate::manifest::diagnostic::Diagnostic;
use crate::sys;

/// A save is several events, and a tool may save several files: wait for a pause this long...
const QUIET: Duration = Duration::from_millis(20);
/// ...but no longer than this in all.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// The folders are searched once the pause has lasted this long, so that a long search and the pause pass together.
const SEARCH_AFTER: Duration = Duration::from_millis(2);
/// Editors save by deleting and creating.
const COMEBACK: Duration = Duration::from_millis(100);
/// Time for the watcher to report a write that began as the files were read.
const WATCHER_LAG: Duration = Duration::from_millis(10);
/// When writes have held up a load for this long, the configuration counts as stale.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// With `--on-error skip`, writes hold up the other files no longer than this.
const SKIPPED_AFTER: Duration = Duration::from_secs(1);
/// Each takes `WATCHER_LAG`, so this adds a second at most to a start.
const CATCH_ROUNDS: usize = 100;
/// For file systems that send no events.
const POLL: Duration = Duration::from_secs(2);
/// Listing a name takes some 8 µs, so with this much pause for each, polling takes under half a percent of a core.
const POLL_PER_NAME: Duration = Duration::from_millis(2);

pub enum News {
    Changed(Snapshot),
    /// The files can't be read at present, for this reason.
    Stalled(Box<Diagnostic>),
    /// The news before this covers the files as they were when these began to wait.
    CaughtUp(Vec<Waiter>),
}

/// Somebody who waits until the files have been judged.
pub type Waiter = oneshot::Sender<()>;

enum Wake {
    Event(notify::Event),
    Reload,
    Wait(Waiter),
}

#[derive(Clone)]
pub struct ReloadHandle(Sender<Wake>);

impl ReloadHandle {
    /// Reads every file again now, and has them loaded even if they are unchanged.
    pub fn reload(&self) {
        let _ = self.0.send(Wake::Reload);
    }

    /// Reads every file again, since the event of a save may be yet to come. Only a change is loaded.
    pub fn catch_up(&self) -> oneshot::Receiver<()> {
        let (waiter, judged) = oneshot::channel();
        let _ = self.0.send(Wake::Wait(waiter));
        judged
    }
}

/// Files that events have named.
#[derive(Default)]
struct Touched {
    all: bool,
    real_paths: HashSet<PathBuf>,
}

impl Touched {
    fn add(&mut self, event: &notify::Event) {
        self.all |= event.need_rescan();
        self.real_paths.extend(event.paths.iter().cloned());
    }

    fn has(&self, file: &ListedFile) -> bool {
        self.all || self.real_paths.contains(&*file.real)
    }

    fn is_empty(&self) -> bool {
        !self.all && self.real_paths.is_empty()
    }
}

pub struct Follower {
    reader: Reader,
    watcher: Watcher,
    wakes: Receiver<Wake>,
    tell: Box<dyn Fn(News) + Send>,
    /// The listing and the digest of the last snapshot. The listing counts only if all of it could be read.
    listing: Listing,
    digest: Option<u64>,
    /// The result of a search that was made after the last event, while its pause went on.
    found_early: Option<Listing>,
    is_caught_up: bool,
    /// Files to read again whatever their stamps say, since two writes can fall in one tick of the clock.
    touched: Touched,
    missing_since: Option<Instant>,
    /// Since when writes have held up the next snapshot.
    held_up_since: Option<Instant>,
    is_stalled: bool,
    /// SIGHUP has come since the last snapshot.
    is_forced: bool,
    /// Files that were left out of the last snapshot for being written. They hold up no other.
    passed_over: HashSet<Arc<Path>>,
    waiters: Vec<Waiter>,
}

impl Follower {
    /// Tells of the files as they are, and then of each change, from a thread of its own.
    pub fn spawn(reader: Reader, tell: impl Fn(News) + Send + 'static) -> io::Result<ReloadHandle> {
        let (sender, wakes) = mpsc::channel();
        let events = sender.clone();
        let mut follower = Self {
            reader,
            watcher: Watcher::new(move |event| drop(events.send(Wake::Event(event)))),
            wakes,
            tell: Box::new(tell),
            listing: Listing::default(),
            digest: None,
            found_early: None,
            is_caught_up: false,
            touched: Touched::default(),
            missing_since: None,
            held_up_since: None,
            is_stalled: false,
            is_forced: false,
            passed_over: HashSet::default(),
            waiters: Vec::new(),
        };
        std::thread::Builder::new().name("files".to_owned()).spawn(move || {
            loop {
                let pause = follower.look_for_waiters().unwrap_or_else(|| follower.poll_interval());
                follower.wait(if follower.touched.is_empty() { pause } else { pause.min(QUIET) });
            }
        })?;
        Ok(ReloadHandle(sender))
    }

    /// A look serves only those who were waiting when it began.
    fn look_for_waiters(&mut self) -> Option<Duration> {
        let mut waiters = std::mem::take(&mut self.waiters);
        waiters.retain(|waiter| !waiter.is_closed());
        let pause = self.look();
        if pause.is_some() && !self.is_stalled {
            self.waiters.append(&mut waiters);
        } else if !waiters.is_empty() {
            (self.tell)(News::CaughtUp(waiters));
        }
        pause
    }

    /// Reads what has changed, and tells of it. Gives how soon to look again, if it has to wait first.
    fn look(&mut self) -> Option<Duration> {
        // Every file is looked at, whatever the events say. An earlier edit that sent none may hold a later one's guard.
        let mut listing = self.found_early.take().unwrap_or_else(|| Listing::of(&self.reader.root));
        if self.is_caught_up && self.touched.is_empty() && listing == self.listing {
            return None;
        }
        self.is_caught_up = false;
        // A folder that wasn't watched may have changed since it was listed.
        if self.watcher.follow(&listing) {
            listing = Listing::of(&self.reader.root);
            self.watcher.follow(&listing);
        }
        if let Some(pause) = self.wait_for_removed(&listing) {
            return Some(pause);
        }
        let (mut errors, mut unfinished) = self.read_changed(&listing);
        if let Some(pause) = self.wait_for_writers(&unfinished) {
            return Some(pause);
        }
        if self.listing.files.is_empty() {
            self.catch_between_saves(&mut unfinished);
        }
        self.missing_since = None;
        self.held_up_since = None;
        self.is_stalled = false;
        errors.extend(unfinished.iter().map(|file| still_written(&file.path)));
        self.passed_over = unfinished.iter().map(|file| file.path.clone()).collect();
        // A file that couldn't be read is tried again at each poll.
        self.is_caught_up = errors.is_empty();
        let mut snapshot = self.reader.snapshot(&listing, errors);
        snapshot.is_forced = std::mem::take(&mut self.is_forced);
        let digest = Some(snapshot.digest());
        if std::mem::replace(&mut self.digest, digest) != digest {
            (self.tell)(News::Changed(snapshot));
        }
        self.watcher.note_read(&listing);
        self.listing = listing;
        None
    }

    /// Gives the errors, and the files that are being written. Half a YAML file often parses, so those aren't read.
    fn read_changed<'a>(&mut self, listing: &'a Listing) -> (Vec<Diagnostic>, Vec<&'a ListedFile>) {
        let touched = std::mem::take(&mut self.touched);
        let read = |file| {
            let is_open = self.watcher.is_open(file);
            let is_due = !is_open && (touched.has(file) || !self.reader.has_read(file));
            (file, is_open, is_due.then(|| read_bytes(file)))
        };
        let contents: Vec<_> = listing.files.iter().map(read).collect();
        let written = self.written_meanwhile();
        let mut errors = Vec::new();
        let mut unfinished = Vec::new();
        for (file, is_open, content) in contents {
            // A file may also have gone since the listing.
            if is_open || written.has(file) || (!self.touched.is_empty() && !file.real.exists()) {
                self.reader.distrust(file);
                unfinished.push(file);
            } else if let Some(Err(error)) = content.map(|content| self.reader.learn(file, content)) {
                errors.push(*error);
            }
        }
        (errors, unfinished)
    }

    /// A start can't pass over a file that it knows nothing of, since that may hold the only ingress. One that is
    /// saved over and over is never quiet for long, but can be read between two saves.
    fn catch_between_saves(&mut self, unfinished: &mut Vec<&ListedFile>) {
        for _ in 0..CATCH_ROUNDS {
            self.watcher.forget_closed();
            // Each content comes with whether the kernel kept writers out meanwhile.
            let read = |file: &&ListedFile| match sys::hold_off_writers(&file.real) {
                Ok(_lease) => Some((read_bytes(file), true)),
                Err(_) => (!self.watcher.is_open(file)).then(|| (read_bytes(file), false)),
            };
            let mut contents = unfinished.iter().map(read).collect::<Vec<_>>().into_iter();
            if contents.len() == 0 {
                return;
            }
            let written = self.written_meanwhile();
            unfinished.retain(|file| match contents.next().flatten() {
                Some((content, was_alone)) if was_alone || !written.has(file) => {
                    self.reader.learn(file, content).is_err()
                }
                _ => true,
            });
        }
    }

    fn written_meanwhile(&mut self) -> Touched {
        let deadline = Instant::now() + WATCHER_LAG;
        let mut written = Touched::default();
        while let Some(wake) = self.next_wake(deadline) {
            let event = if let Wake::Event(event) = &wake { Some(event.clone()) } else { None };
            if let (Some(Change::Write), Some(event)) = (self.note(wake), event) {
                written.add(&event);
            }
        }
        written
    }

    fn wait_for_writers(&mut self, unfinished: &[&ListedFile]) -> Option<Duration> {
        let path = unfinished.iter().map(|file| &file.path).find(|path| !self.passed_over.contains(*path))?;
        let waited = self.held_up_since.get_or_insert_with(Instant::now).elapsed();
        if self.reader.on_error == OnError::Skip {
            return SKIPPED_AFTER.checked_sub(waited);
        }
        if waited >= STALE_AFTER && !std::mem::replace(&mut self.is_stalled, true) {
            (self.tell)(News::Stalled(still_written(path).into()));
            // Even if the content ends up the same, a load must follow to end the staleness.
            self.digest = None;
        }
        Some(STALE_AFTER.checked_sub(waited).unwrap_or(POLL).min(POLL))
    }

    fn wait_for_removed(&mut self, listing: &Listing) -> Option<Duration> {
        let present: HashSet<_> = listing.files.iter().map(|file| file.path.as_os_str()).collect();
        if self.listing.files.iter().all(|file| present.contains(file.path.as_os_str())) {
            self.missing_since = None;
            return None;
        }
        COMEBACK.checked_sub(self.missing_since.get_or_insert_with(Instant::now).elapsed())
    }

    fn poll_interval(&self) -> Duration {
        let Listing { files, folders, links, .. } = &self.listing;
        POLL.max(POLL_PER_NAME * (files.len() + folders.len() + links.len()) as u32)
    }

    /// Waits out the pause, or until changes have come and settled, or until a reload is asked for.
    fn wait(&mut self, pause: Duration) {
        let mut deadline = Instant::now() + pause;
        let mut first_change = None;
        let mut search_at = None;
        let mut has_searched = false;
        loop {
            let Some(wake) = self.next_wake(search_at.unwrap_or(deadline)) else {
                if search_at.take().is_none() {
                    return;
                }
                has_searched = true;
                self.found_early = Some(Listing::of(&self.reader.root));
                continue;
            };
            let is_urgent = matches!(wake, Wake::Reload);
            if self.note(wake).is_some() {
                let now = Instant::now();
                deadline = match is_urgent {
                    true => now,
                    false => (now + QUIET).min(*first_change.get_or_insert(now) + LONGEST_WAIT),
                };
                search_at = Some(now + SEARCH_AFTER).filter(|at| *at < deadline && !has_searched);
            }
        }
    }

    fn next_wake(&self, deadline: Instant) -> Option<Wake> {
        // A flood of events must not hold off the deadline for ever.
        let left = (deadline + LONGEST_WAIT).checked_duration_since(Instant::now())?;
        self.wakes.recv_timeout(left.saturating_sub(LONGEST_WAIT)).ok()
    }

    fn note(&mut self, wake: Wake) -> Option<Change> {
        match wake {
            Wake::Event(event) => {
                let change = self.watcher.note(&event)?;
                self.found_early = None;
                self.touched.add(&event);
                return Some(change);
            }
            Wake::Reload => {
                self.digest = None;
                self.is_forced = true;
                self.watcher.assume_closed();
            }
            Wake::Wait(waiter) => self.waiters.push(waiter),
        }
        self.found_early = None;
        self.touched.all = true;
        Some(Change::Other)
    }
}

fn still_written(path: &Path) -> Diagnostic {
    Diagnostic::error("this file is still being written", "it loads once its writer closes it").in_file(path)
}
