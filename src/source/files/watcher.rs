//! Watches the folders of a listing, and knows which files are in the middle of a write.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::event::{AccessKind, ModifyKind, RenameMode};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};

use super::listing::{ListedFile, Listing, Stamp, is_manifest_name};
use crate::sys;
use crate::telemetry::log::throttled;

/// Setting a file's time looks like a write that no close follows. Where the kernel won't say who has a file open, a file
/// that stays at its old length for this long counts as only touched.
const ONLY_TOUCHED_AFTER: Duration = Duration::from_secs(1);

pub struct Watcher {
    /// `None` if the system has no watches to give; polling then does all the work.
    inner: Option<RecommendedWatcher>,
    /// Each watched folder with its inode.
    watched: HashMap<PathBuf, u64>,
    folders: HashSet<PathBuf>,
    links: HashSet<PathBuf>,
    /// Files written to and not yet closed.
    open: HashMap<PathBuf, OpenFile>,
    /// An open file whose name a rename has just taken away, with the id of that rename.
    moved: Option<(usize, OpenFile)>,
    /// Each file's stamp when it was last closed or read.
    whole: foldhash::HashMap<Arc<Path>, Stamp>,
}

struct OpenFile {
    inode: u64,
    /// A close doesn't end the write by itself, since it may be that of a second writer, such as `touch`.
    saw_close: bool,
    last_write: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// Bytes changed in place, so a read at that time may have seen half.
    Write,
    Other,
}

impl Watcher {
    pub fn new(mut on_event: impl FnMut(Event) + Send + 'static) -> Self {
        // Opens are left out, or our own reading would wake us.
        let config = Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let handler = move |event: notify::Result<Event>| {
            if let Ok(event) = event {
                on_event(event);
            }
        };
        let inner = RecommendedWatcher::new(handler, config)
            .inspect_err(|error| tracing::warn!(%error, "can't watch the configuration; polling it instead"))
            .ok();
        Self {
            inner,
            watched: HashMap::new(),
            folders: HashSet::new(),
            links: HashSet::new(),
            open: HashMap::new(),
            moved: None,
            whole: Default::default(),
        }
    }

    /// Watches what the listing depends on. Says whether a watch is new, and so may have missed something.
    pub fn follow(&mut self, listing: &Listing) -> bool {
        self.folders = listing.folders.iter().map(|(folder, _)| folder.clone()).collect();
        self.links = listing.links.iter().cloned().collect();
        let parents: HashSet<&Path> = listing.links.iter().filter_map(|link| link.parent()).collect();
        let parents = parents
            .into_iter()
            .filter_map(|parent| Some((parent.to_owned(), fs::metadata(parent).ok()?.ino())));
        let wanted: HashMap<PathBuf, u64> = listing.folders.iter().cloned().chain(parents).collect();
        self.forget_closed();
        let Some(inner) = &mut self.inner else { return false };
        for (folder, _) in self.watched.extract_if(|folder, inode| wanted.get(folder) != Some(inode)) {
            // The watch of a folder that is gone has ended by itself.
            let _ = inner.unwatch(&folder);
        }
        let mut added = HashSet::new();
        for (folder, inode) in wanted {
            if self.watched.insert(folder.clone(), inode).is_some() {
                continue;
            }
            match inner.watch(&folder, RecursiveMode::NonRecursive) {
                Ok(()) => drop(added.insert(folder)),
                Err(error) => throttled!(warn, ?folder, %error, "can't watch a folder; polling it instead"),
            }
        }
        for file in listing
            .files
            .iter()
            .filter(|file| file.real.parent().is_some_and(|folder| added.contains(folder)))
        {
            if is_open_for_writing(&file.real) == Some(true) {
                self.mark_open(&file.real);
            }
        }
        !added.is_empty()
    }

    /// What the event means for the configuration, if anything.
    pub fn note(&mut self, event: &Event) -> Option<Change> {
        if event.need_rescan() {
            // Closes may be among the lost events.
            self.assume_closed();
            return Some(Change::Write);
        }
        let mut change = None;
        for path in &event.paths {
            let in_folder = path.parent().is_some_and(|parent| self.folders.contains(parent));
            let is_manifest =
                self.links.contains(path) || (in_folder && path.file_name().is_some_and(is_manifest_name));
            match event.kind {
                EventKind::Modify(ModifyKind::Data(_)) if is_manifest => {
                    self.mark_open(path);
                    return Some(Change::Write);
                }
                EventKind::Access(AccessKind::Close(_)) if is_manifest => {
                    if let Some(open) = self.open.get_mut(path) {
                        open.saw_close = true;
                        self.whole.extend(stamp_of(path).map(|stamp| (path.as_path().into(), stamp)));
                    }
                }
                // A file can be renamed in the middle of its write.
                EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
                    self.open.remove(path);
                    if let Some((_, open)) = self
                        .moved
                        .take()
                        .filter(|(rename, _)| Some(*rename) == event.tracker() && is_manifest)
                    {
                        self.open.insert(path.clone(), OpenFile { inode: inode_of(path), ..open });
                    }
                    self.forget_folder(path);
                }
                EventKind::Modify(ModifyKind::Name(RenameMode::Both)) => {}
                EventKind::Modify(ModifyKind::Data(_)) | EventKind::Access(_) => continue,
                EventKind::Create(_)
                    if is_manifest
                        && fs::symlink_metadata(path).is_ok_and(|new| new.is_file() && new.len() == 0) =>
                {
                    self.mark_open(path);
                }
                EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) => {
                    self.moved = event.tracker().zip(self.open.remove(path));
                    self.forget_folder(path);
                }
                _ => {}
            }
            if is_manifest || self.watched.contains_key(path) || (in_folder && path.is_dir()) {
                change = Some(Change::Other);
            }
        }
        change
    }

    /// Forgets the files that nobody has open any more. The kernel is asked first, since `truncate` and setting a
    /// file's time look like writes, and no close follows them.
    pub fn forget_closed(&mut self) {
        self.open.retain(|path, open| {
            // A stamp that is still the same was taken after the last write, and so may be that of half a file.
            let was_only_touched = || {
                open.last_write.elapsed() >= ONLY_TOUCHED_AFTER
                    && stamp_of(path)
                        .zip(self.whole.get(path.as_path()))
                        .is_some_and(|(now, whole)| now.len == whole.len && now != *whole)
            };
            is_open_for_writing(path).unwrap_or_else(|| !open.saw_close && !was_only_touched())
        });
    }

    /// Counts every written file as closed, unless the kernel says that it is open.
    pub fn assume_closed(&mut self) {
        for open in self.open.values_mut() {
            open.saw_close = true;
        }
    }

    /// The files of `listing` have been read, but for those that are open.
    pub fn note_read(&mut self, listing: &Listing) {
        if self.whole.len() > 2 * listing.files.len() {
            self.whole.retain(|path, _| self.open.contains_key(&**path));
        }
        let closed = listing.files.iter().filter(|file| !self.open.contains_key(&*file.real));
        for file in closed {
            self.whole.insert(file.real.clone(), file.stamp);
        }
    }

    /// Whether the file is in the middle of a write.
    pub fn is_open(&self, file: &ListedFile) -> bool {
        self.open.get(&*file.real).is_some_and(|open| open.inode == file.stamp.inode)
    }

    /// A new folder can get the inode of the old one, so the inode alone doesn't show a replacement.
    fn forget_folder(&mut self, path: &Path) {
        if let Some(inode) = self.watched.get_mut(path) {
            *inode = 0;
        }
    }

    fn mark_open(&mut self, path: &Path) {
        self.open.insert(
            path.to_owned(),
            OpenFile { inode: inode_of(path), saw_close: false, last_write: Instant::now() },
        );
    }
}

/// `None` where the kernel won't tell this process.
fn is_open_for_writing(path: &Path) -> Option<bool> {
    match sys::hold_off_writers(path) {
        Ok(_) => Some(false),
        Err(error) => (error.kind() == std::io::ErrorKind::WouldBlock).then_some(true),
    }
}

fn stamp_of(path: &Path) -> Option<Stamp> {
    fs::metadata(path).map(|metadata| Stamp::of(&metadata)).ok()
}

/// Zero if the file has moved on already; the event for that follows.
fn inode_of(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.ino())
}
