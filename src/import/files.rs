//! Reads the source and the files that it names, within limits.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::manifest::diagnostic::{Diagnostic, Excerpt, Location};
use crate::model::Shown;

/// A file counts again each time that it is included.
const MAX_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 10_000;

/// What `nginx -T` puts before each file.
const DUMP_HEADER: &str = "# configuration file ";

/// An error that ends the import.
pub type Fallible<T> = Result<T, Box<Diagnostic>>;

#[derive(Clone)]
pub struct File {
    pub path: Rc<Path>,
    /// Each line ends in a line feed alone.
    pub text: Rc<str>,
}

impl File {
    /// The line isn't quoted, since it may hold a secret.
    pub fn error(&self, line: usize, message: impl Into<String>, help: &str) -> Box<Diagnostic> {
        let excerpt = Some(Excerpt { line, column: 1, parts: None });
        Diagnostic::error(message, help).at(Location { path: (*self.path).into(), excerpt }).into()
    }
}

pub struct Files {
    pub main: File,
    root: Option<PathBuf>,
    /// If the source is the output of `nginx -T`, its files. No other file is then read.
    dump: BTreeMap<PathBuf, Rc<str>>,
    /// Those of them that have been read.
    opened: RefCell<BTreeSet<PathBuf>>,
    bytes: Cell<usize>,
    count: Cell<usize>,
}

impl Files {
    pub fn open(path: &Path, root: Option<&Path>) -> Fallible<Self> {
        let bytes = read_bounded(path).map_err(|error| {
            let help = "give the proxy's main file, or a file with the output of `nginx -T`";
            Diagnostic::error(format!("can't read the file: {error}"), help).in_file(path)
        })?;
        if let Some(root) = root.filter(|root| !root.is_dir()) {
            let help = "give the folder that stands for `/` of the proxy's machine";
            return Err(Diagnostic::error("`--root` is not a folder", help).in_file(root).into());
        }
        Ok(Self { root: root.map(Path::to_owned), ..Self::holding(path, &bytes)? })
    }

    /// The same, with the main file's content in place of the disk's.
    pub fn holding(path: &Path, bytes: &[u8]) -> Fallible<Self> {
        let main = decode(path, bytes)?;
        let dump = split_dump(&main.text);
        let main =
            dump.first().map_or(main, |(path, text)| File { path: (**path).into(), text: text.clone() });
        let dump = dump.into_iter().collect();
        let opened = RefCell::new([main.path.to_path_buf()].into());
        Ok(Self { main, root: None, dump, opened, bytes: bytes.len().into(), count: 1.into() })
    }

    /// Keeps it from the disk.
    pub fn sealed(mut self) -> Self {
        self.dump.insert(self.main.path.to_path_buf(), self.main.text.clone());
        self
    }

    /// The files that a path or a glob names, in order. The inner error says why they can't be had.
    pub fn matching(&self, pattern: &str) -> Fallible<Result<Vec<File>, String>> {
        if !pattern.contains(['*', '?', '[']) {
            return Ok(self.named(pattern)?.map(|file| vec![file]));
        }
        let paths = match self.expand(pattern) {
            Ok(paths) => paths,
            Err(cause) => return Ok(Err(cause)),
        };
        let files: Fallible<Vec<_>> = paths.iter().map(|path| self.read(path)).collect();
        Ok(files?.into_iter().collect())
    }

    /// nginx dumps only what it includes. So any other part is the rest of a file with a comment like a dump's header.
    pub fn refuse_stray_part(&self) -> Fallible<()> {
        let opened = self.opened.borrow();
        let Some(path) = self.dump.keys().find(|path| !opened.contains(*path)) else { return Ok(()) };
        let help = "if its line `# configuration file …:` is a comment within another file, remove that line";
        Err(Diagnostic::error("the output of `nginx -T` has this file, but nothing includes it", help)
            .in_file(path)
            .into())
    }

    pub fn named(&self, name: &str) -> Fallible<Result<File, String>> {
        self.read(&self.base_of(name).join(name.trim_start_matches('/')))
    }

    /// Relative paths begin beside the main file.
    fn base_of(&self, name: &str) -> &Path {
        match &self.root {
            _ if !name.starts_with('/') => self.main.path.parent().unwrap_or(Path::new("")),
            Some(root) if self.dump.is_empty() => root,
            _ => Path::new("/"),
        }
    }

    fn expand(&self, pattern: &str) -> Result<Vec<PathBuf>, String> {
        let base = self.base_of(pattern);
        // To glob(3), two stars are as one.
        let mut relative: Vec<char> = pattern.trim_start_matches('/').chars().collect();
        relative.dedup_by(|a, b| *a == '*' && *b == '*');
        let relative = String::from_iter(relative);
        let whole = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(&relative);
        let whole = whole.to_string_lossy();
        let options = glob::MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            ..glob::MatchOptions::new()
        };
        let invalid = |error: glob::PatternError| format!("its glob is invalid: {}", error.msg);
        if !self.dump.is_empty() {
            let pattern = glob::Pattern::new(&whole).map_err(invalid)?;
            return Ok(self
                .dump
                .keys()
                .filter(|it| pattern.matches_path_with(it, options))
                .cloned()
                .collect());
        }
        // To nginx, a folder that isn't there is no fault. But if it lies outside the main file's own, the main file
        // may have come from another machine, where the folder has guards in it.
        let fixed = relative.split(['*', '?', '[']).next().unwrap_or_default();
        let folder = Path::new(".").join(base).join(fixed.rsplit_once('/').map_or("", |(folder, _)| folder));
        let home = std::path::absolute(&self.main.path).ok();
        let is_at_home = !pattern.starts_with('/')
            || self.root.is_some()
            || home.as_deref().and_then(Path::parent).is_some_and(|home| folder.starts_with(home));
        match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_at_home => return Ok(Vec::new()),
            Err(error) => return Err(cant_read(folder.strip_prefix(".").unwrap_or(&folder), &error)),
            Ok(_) => {}
        }
        // With this option the crate panics on a name that isn't UTF-8, so hidden files are left out below.
        let listing = glob::MatchOptions { require_literal_leading_dot: false, ..options };
        let is_hidden =
            |path: &Path| path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
        let wants_hidden = is_hidden(Path::new(&relative));
        let found = glob::glob_with(&whole, listing).map_err(invalid)?.take(MAX_FILES + 1);
        let found = found.filter(|path| path.as_ref().map_or(true, |path| wants_hidden || !is_hidden(path)));
        found.map(|path| path.map_err(|error| cant_read(error.path(), error.error()))).collect()
    }

    fn read(&self, path: &Path) -> Fallible<Result<File, String>> {
        let bytes = match self.dump.get(path) {
            Some(text) => {
                self.opened.borrow_mut().insert(path.to_owned());
                Ok(text.as_bytes().to_vec())
            }
            None if self.dump.is_empty() => self.read_from_disk(path),
            None => Err(io::Error::other("the output of `nginx -T` doesn't have it")),
        };
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(error) => return Ok(Err(cant_read(path, &error))),
        };
        self.count.update(|count| count + 1);
        self.bytes.update(|total| total + bytes.len());
        if self.count.get() > MAX_FILES {
            let help = "join the files, or include fewer";
            let error = Diagnostic::error("the source includes more than the limit of 10,000 files", help);
            return Err(error.in_file(path).into());
        }
        if self.bytes.get() > MAX_BYTES {
            return Err(too_large(path));
        }
        decode(path, &bytes).map(Ok)
    }

    fn read_from_disk(&self, path: &Path) -> io::Result<Vec<u8>> {
        // A link such as those of `sites-enabled` names a path of the proxy's machine too.
        let target = self.root.as_ref().zip(fs::read_link(path).ok());
        let rooted = target.and_then(|(root, target)| Some(root.join(target.strip_prefix("/").ok()?)));
        let path = rooted.as_deref().filter(|rooted| rooted.exists()).unwrap_or(path);
        // Opening a pipe would wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        read_bounded(path)
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn cant_read(path: &Path, error: &io::Error) -> String {
    format!("`{}` can't be read: {error}", Shown(&path.to_string_lossy()))
}

fn too_large(path: &Path) -> Box<Diagnostic> {
    let message = "the source and what it includes are larger than the limit of 64 MiB";
    Diagnostic::error(message, "import it in parts").in_file(path).into()
}

fn decode(path: &Path, bytes: &[u8]) -> Fallible<File> {
    if bytes.len() > MAX_BYTES {
        return Err(too_large(path));
    }
    // The proxies take any bytes in a comment, so those that aren't UTF-8 are replaced and not refused.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        let help = "save the file with the encoding UTF-8";
        return Err(Diagnostic::error("this is not UTF-8 text", help).in_file(path).into());
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "");
    Ok(File { path: path.into(), text: text.into() })
}

/// The files in the output of `nginx -T`, the main one first. Any other text has none.
fn split_dump(text: &str) -> Vec<(PathBuf, Rc<str>)> {
    let mut files: Vec<(PathBuf, String)> = Vec::new();
    let mut seen = BTreeSet::new();
    // Where standard error was saved too, nginx's messages stand before the first file or after the last.
    for line in text.split_inclusive('\n').filter(|line| !line.starts_with("nginx: ")) {
        let header = line.trim_end().strip_prefix(DUMP_HEADER).and_then(|rest| rest.strip_suffix(':'));
        // nginx dumps each file once, so a header that comes again is a comment.
        match (header.filter(|path| path.contains(['/', '.']) && seen.insert(*path)), files.last_mut()) {
            (Some(path), _) => files.push((path.into(), String::new())),
            (None, Some((_, content))) => content.push_str(line),
            (None, None) if line.trim().is_empty() || line.starts_with('#') => {}
            (None, None) => break,
        }
    }
    files.into_iter().map(|(path, content)| (path, content.into())).collect()
}
