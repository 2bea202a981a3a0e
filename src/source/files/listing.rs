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

#[derive(Clone, Default, PartialEq)]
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

    /// What a new search would find if nothing has changed but at these real paths. `None` unless all that has
    /// happened there is that listed files were saved.
    pub fn after_saves<'a>(&self, touched: impl IntoIterator<Item = &'a PathBuf>) -> Option<Self> {
        let mut listing = self.clone();
        for path in touched {
            let listed = listing.files.iter_mut().find(|file| file.real.as_os_str() == path.as_os_str());
            match (listed, fs::symlink_metadata(path)) {
                // A file with a second name may be listed under that one too.
                (Some(file), Ok(now)) if now.is_file() && now.nlink() == 1 => file.stamp = Stamp::of(&now),
                // An editor's draft, which has been renamed into place.
                (None, Err(error)) if error.kind() == io::ErrorKind::NotFound && !self.depends_on(path) => {}
                _ => return None,
            }
        }
        Some(listing)
    }

    /// Whether the search came to `path` for anything but a file of its own.
    fn depends_on(&self, path: &Path) -> bool {
        let folders = self.folders.iter().map(|(folder, _)| folder);
        !self.errors.is_empty() || folders.chain(&self.links).any(|known| known.starts_with(path))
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
        let entries = fs::read_dir(&real).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = entries.unwrap_or_else(|error| {
            self.listing.errors.push(unreadable(path, &error));
            Vec::new()
        });
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        // The root of a mounted volume has a `lost+found` that only root may open.
        entries.retain(|entry| !is_hidden(&entry.file_name()) && entry.file_name() != "lost+found");
        for entry in &entries {
            let path = path.join(entry.file_name());
            if let Err(error) = self.visit(&path, entry)
                && (is_manifest_name(&entry.file_name()) || error.kind() != io::ErrorKind::NotFound)
            {
                self.listing.errors.push(unreadable(&path, &error));
            }
        }
    }

    fn visit(&mut self, path: &Path, entry: &fs::DirEntry) -> io::Result<()> {
        let kind = entry.file_type()?;
        let is_manifest = is_manifest_name(&entry.file_name());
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Makes the change in a folder of manifests, and says whether a listing could follow it without a search.
    fn follows(touched: &[&str], change: impl Fn(&dyn Fn(&str) -> PathBuf) -> io::Result<()>) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let at = |name: &str| root.join(name);
        for name in ["team", ".data"] {
            fs::create_dir(at(name)).unwrap();
        }
        for name in ["a.yaml", "team/b.yaml", ".data/c.yaml", ".draft"] {
            fs::write(at(name), name).unwrap();
        }
        symlink(".data/c.yaml", at("c.yaml")).unwrap();
        let before = Listing::of(&root);
        change(&at).unwrap();
        let after = before.after_saves(&Vec::from_iter(touched.iter().copied().map(at)));
        after.inspect(|after| assert!(*after == Listing::of(&root) && *after != before)).is_some()
    }

    #[test]
    fn a_save_needs_no_search() {
        assert!(follows(&["team/b.yaml"], |at| fs::write(at("team/b.yaml"), "new")));
        assert!(follows(&[".data/c.yaml"], |at| fs::write(at(".data/c.yaml"), "new")));
        assert!(follows(&[".draft", "a.yaml"], |at| fs::rename(at(".draft"), at("a.yaml"))));
    }

    #[test]
    fn any_other_change_needs_a_search() {
        assert!(!follows(&["new.yaml"], |at| fs::write(at("new.yaml"), "new")));
        assert!(!follows(&["a.yaml"], |at| fs::remove_file(at("a.yaml"))));
        assert!(!follows(&["c.yaml"], |at| fs::remove_file(at("c.yaml"))));
        assert!(!follows(&["team"], |at| fs::remove_dir_all(at("team"))));
        assert!(!follows(&[".data"], |at| fs::remove_dir_all(at(".data"))));
        assert!(!follows(&["a.yaml"], |at| fs::hard_link(at("a.yaml"), at("team/a.yaml"))));
        assert!(!follows(&["a.yaml"], |at| {
            fs::remove_file(at("a.yaml")).and_then(|()| symlink(".draft", at("a.yaml")))
        }));
    }
}
