//! `--pid-file`: names the process that takes signals, through upgrades too.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, process};

use tempfile::NamedTempFile;

pub struct PidFile {
    path: PathBuf,
    draft: Option<NamedTempFile>,
}

impl PidFile {
    /// Does all that can fail for want of rights or space, and changes nothing yet.
    pub fn prepare(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().filter(|_| !path.is_dir()).ok_or(io::ErrorKind::IsADirectory)?;
        let mut draft =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o644)).tempfile_in(folder)?;
        writeln!(draft, "{}", process::id())?;
        Ok(Self { path, draft: Some(draft) })
    }

    pub fn publish(&mut self) {
        if let Some(Err(error)) = self.draft.take().map(|draft| draft.persist(&self.path)) {
            tracing::warn!(path = ?self.path, %error, "can't write the pid file");
        }
    }
}

impl Drop for PidFile {
    /// After an upgrade the file is the new process's, and stays.
    fn drop(&mut self) {
        if fs::read_to_string(&self.path).is_ok_and(|pid| pid.trim() == process::id().to_string()) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
