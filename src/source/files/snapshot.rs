//! The content of every manifest file at one moment.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use super::listing::{ListedFile, Listing, unreadable};
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{Excess, MAX_FILE_BYTES};

pub struct Snapshot {
    pub files: Vec<(Arc<Path>, Vec<u8>)>,
    /// What couldn't be listed or read.
    pub errors: Vec<Diagnostic>,
}

impl Snapshot {
    pub fn read(listing: &Listing) -> Self {
        let mut snapshot = Self { files: Vec::new(), errors: listing.errors.clone() };
        for file in &listing.files {
            match read(file) {
                Ok(Some(bytes)) => snapshot.files.push((file.path.clone(), bytes)),
                Ok(None) => snapshot.errors.push(Excess::FileSize.diagnostic().in_file(&file.path)),
                Err(error) => snapshot.errors.push(unreadable(&file.path, &error)),
            }
        }
        snapshot
    }

    /// Treats a file as unreadable.
    pub fn withhold(&mut self, why: Diagnostic) {
        self.files.retain(|(path, _)| Some(path) != why.path());
        self.errors.push(why);
    }

    /// Equal for equal content, so that a save that changes nothing is no reload.
    pub fn digest(&self) -> u64 {
        let mut digest = DefaultHasher::new();
        self.files.hash(&mut digest);
        self.errors.iter().for_each(|error| error.one_line().hash(&mut digest));
        digest.finish()
    }
}

/// `None` if it is over the limit.
fn read(file: &ListedFile) -> io::Result<Option<Vec<u8>>> {
    if file.stamp.len > MAX_FILE_BYTES {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(file.stamp.len as usize);
    File::open(&file.real)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= MAX_FILE_BYTES).then_some(bytes))
}
