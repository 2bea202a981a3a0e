//! Finds the manifest files under `--config`, without reading them.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use crate::manifest::diagnostic::Diagnostic;

const ENDINGS: [&str; 3] = ["yaml", "yml", "json"];
/// Real endings that are one letter from one of ours.
const OTHER_FORMATS: [&str; 11] =
    ["haml", "raml", "saml", "xaml", "eyaml", "bson", "cson", "hjson", "jsonc", "jsonl", "jsonp"];
/// As many as the kernel follows.
const MAX_LINK_HOPS: usize = 40;

#[derive(Default, PartialEq)]
pub struct Listing {
    pub files: Vec<ListedFile>,
    pub errors: Vec<Diagnostic>,
    /// The real folders that were searched, with the inode that tells a replacement.
    pub folders: BTreeSet<(PathBuf, u64)>,
    /// Names outside those folders that decide what is found: the root, and where links lead.
    pub links: BTreeSet<PathBuf>,
}

#[derive(Clone, PartialEq)]
pub struct ListedFile {
    /// As the user knows it.
    pub path: Arc<Path>,
    /// With links resolved, as the watcher reports it.
    pub real: Arc<Path>,
    pub stamp: Stamp,
}

/// Changes whenever the content does, short of two writes within one tick of the clock.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    pub inode: u64,
    pub len: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &fs::Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self { inode: metadata.ino(), len: metadata.len(), changed }
    }
}

impl Listing {
    pub fn of(root: &Path) -> Self {
        let mut search = FolderSearch { listing: Self::default(), seen: Default::default() };
        search.follow(root);
        match fs::metadata(root) {
            Ok(metadata) => {
                // A pipe, such as /dev/stdin, has no real path.
                let real = fs::canonicalize(root).unwrap_or_else(|_| root.to_owned());
                search.add(root, real, &metadata);
            }
            Err(error) => {
                let help =
                    "give `--config` a manifest file or a folder of them; `snigate demo` shows an example";
                let error = Diagnostic::error(format!("can't read the configuration: {error}"), help);
                search.listing.errors.push(error.in_file(root));
            }
        }
        search.listing.files.shrink_to_fit();
        search.listing
    }
}

/// Whether a file in the folder is read. One with a near miss of our endings is, so that it gets its error.
pub fn is_manifest_name(name: &OsStr) -> bool {
    !is_hidden(name) && (has_our_ending(name) || has_misspelt_ending(name))
}

fn has_our_ending(name: &OsStr) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default();
    ENDINGS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// As in `a.ymal`, `a.yam`, `a,yaml` or Notepad's `a.yaml.txt`. Copies such as `a.yaml~` and `a.yaml.bak` are not.
pub fn has_misspelt_ending(name: &OsStr) -> bool {
    let lowered = name.to_string_lossy().to_lowercase();
    let trimmed = lowered.trim_end_matches([' ', '.', ',']);
    let stem = trimmed.strip_suffix(".txt").unwrap_or(trimmed);
    let Some((_, ending)) = stem.rsplit_once(['.', ',']) else { return false };
    !has_our_ending(name)
        && (ending.bytes().all(|byte| byte.is_ascii_alphabetic()) || ending == "yam1")
        && !OTHER_FORMATS.contains(&ending)
        && ENDINGS.iter().any(|known| {
            // Every three-letter markup language is one letter from `yml`.
            let is_yml_like = *known != "yml" || ending.contains('y');
            is_yml_like && strsim::osa_distance(ending, known) <= 1
        })
}

pub fn unreadable(path: &Path, error: &io::Error) -> Diagnostic {
    let help = match error.kind() {
        io::ErrorKind::NotFound => "if it is a link, fix or remove it",
        _ => "make it readable to the user that snigate runs as",
    };
    Diagnostic::error(format!("can't read this: {error}"), help).in_file(path)
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

struct FolderSearch {
    listing: Listing,
    /// Real paths, so that a loop of links ends and a file with two names is read once.
    seen: foldhash::HashSet<OsString>,
}

impl FolderSearch {
    fn add(&mut self, path: &Path, real: PathBuf, metadata: &fs::Metadata) {
        if !self.seen.insert(real.clone().into()) {
            return;
        }
        if !metadata.is_dir() {
            let path = Arc::<Path>::from(path);
            let real = if real.as_os_str() == path.as_os_str() { path.clone() } else { real.into() };
            self.listing.files.push(ListedFile { path, real, stamp: Stamp::of(metadata) });
            return;
        }
        self.listing.folders.insert((real.clone(), metadata.ino()));
        let named = |entry: io::Result<fs::DirEntry>| entry.map(|entry| (entry.file_name(), entry));
        let entries =
            fs::read_dir(&real).and_then(|entries| entries.map(named).collect::<io::Result<Vec<_>>>());
        let mut entries = entries.unwrap_or_else(|error| {
            self.listing.errors.push(unreadable(path, &error));
            Vec::new()
        });
        entries.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        // The root of a mounted volume has a `lost+found` that only root may open.
        entries.retain(|(name, _)| !is_hidden(name) && name != "lost+found");
        self.seen.reserve(entries.len());
        for (name, entry) in &entries {
            let path = path.join(name);
            let is_manifest = is_manifest_name(name);
            if let Err(error) = self.visit(&path, entry, is_manifest)
                && (is_manifest || error.kind() != io::ErrorKind::NotFound)
            {
                self.listing.errors.push(unreadable(&path, &error));
            }
        }
    }

    fn visit(&mut self, path: &Path, entry: &fs::DirEntry, is_manifest: bool) -> io::Result<()> {
        let kind = entry.file_type()?;
        if !is_manifest && !kind.is_dir() && !kind.is_symlink() {
            return Ok(());
        }
        let mut real = entry.path();
        if kind.is_symlink() {
            self.follow(&real);
            real = fs::canonicalize(real)?;
        }
        let metadata = if kind.is_symlink() { fs::metadata(&real)? } else { entry.metadata()? };
        if metadata.is_dir() || (is_manifest && metadata.is_file()) {
            self.add(path, real, &metadata);
        } else if is_manifest {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(())
    }

    /// Notes every link on the way along `path`, and where it ends.
    fn follow(&mut self, path: &Path) {
        let Ok(mut path) = std::path::absolute(path) else { return };
        for _ in 0..MAX_LINK_HOPS {
            let first_link = path.ancestors().filter(|ancestor| ancestor.is_symlink()).last();
            let step = first_link.unwrap_or(&path);
            let (Some(Ok(folder)), Some(name)) = (step.parent().map(fs::canonicalize), step.file_name())
            else {
                return;
            };
            self.listing.links.insert(folder.join(name));
            let (Ok(target), Ok(rest)) = (fs::read_link(step), path.strip_prefix(step)) else { return };
            path = folder.join(target).components().chain(rest.components()).collect();
        }
    }
}
