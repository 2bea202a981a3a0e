//! `--pid-file`: names the process that takes signals, through upgrades too.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, process};

use tempfile::NamedTempFile;

pub struct PidFile {
    path: PathBuf,
}

impl PidFile {
    /// Tries all that can fail for want of rights or space. It keeps no draft, which a killed process would leave behind.
    pub fn prepare(path: &Path) -> io::Result<Self> {
        let file = Self { path: std::path::absolute(path)? };
        file.draft().map(|_| file)
    }

    pub fn publish(&self) {
        if !self.is_ours()
            && let Err(error) = self.draft().and_then(|draft| Ok(draft.persist(&self.path)?))
        {
            tracing::warn!(path = ?self.path, %error, "can't write the pid file");
        }
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        let folder = self.path.parent().filter(|_| !self.path.is_dir()).ok_or(io::ErrorKind::IsADirectory)?;
        let mut draft =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o644)).tempfile_in(folder)?;
        writeln!(draft, "{}", process::id())?;
        Ok(draft)
    }

    fn is_ours(&self) -> bool {
        fs::read_to_string(&self.path).is_ok_and(|pid| pid.trim() == process::id().to_string())
    }
}

impl Drop for PidFile {
    /// After an upgrade the file is the new process's, and stays.
    fn drop(&mut self) {
        if self.is_ours() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
