//! Who owns what is written to a folder, and who else may read its keys.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use rustix::process::{getegid, geteuid, getgroups};

#[derive(Clone, Copy, Default)]
pub struct FileAccess {
    /// The user and group that new files are given to.
    owner: Option<(u32, u32)>,
    pub key_group: Option<u32>,
}

impl FileAccess {
    /// What root makes in another user's `folder` must stay usable by that user.
    pub fn new(folder: Option<&Path>, key_group: Option<u32>) -> Self {
        let folder = folder.filter(|_| geteuid().is_root()).and_then(|folder| folder.metadata().ok());
        let owner = folder.map(|folder| (folder.uid(), folder.gid())).filter(|(user, _)| *user != 0);
        Self { owner, key_group }
    }

    pub fn own_file(self, file: &File) -> io::Result<()> {
        self.owner.map_or(Ok(()), |(user, group)| fchown(file, Some(user), Some(group)))
    }

    /// Gives a folder or a link to the owner. It follows no link, which the owner may have put there.
    pub fn own(self, path: &Path) -> io::Result<()> {
        self.owner.map_or(Ok(()), |(user, group)| lchown(path, Some(user), Some(group)))
    }

    /// Lets the key group, if there is one, read a workload's key.
    pub fn share(self, key: &File) -> io::Result<()> {
        let Some(group) = self.key_group else { return Ok(()) };
        fchown(key, None, Some(group)).map_err(|error| {
            let advice = "add snigate's user to that group";
            io::Error::new(
                error.kind(),
                format!("can't give a key to `--key-group` {group}: {error}; {advice}"),
            )
        })?;
        key.set_permissions(Permissions::from_mode(0o640))
    }

    /// Lets the key group read a key that is already stored. What is missing, a link or another user's is left alone.
    pub fn share_stored(self, path: &Path) -> io::Result<()> {
        let user = self.owner.map_or(geteuid().as_raw(), |(user, _)| user);
        let is_due = |key: fs::Metadata| {
            let is_shared = Some(key.gid()) == self.key_group && key.mode() & 0o777 == 0o640;
            key.is_file() && key.uid() == user && !is_shared
        };
        if !fs::symlink_metadata(path).is_ok_and(is_due) {
            return Ok(());
        }
        let key = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
        if is_due(key.metadata()?) { self.share(&key) } else { Ok(()) }
    }

    /// The key group, if this process has no right to give files to it.
    pub fn foreign_group(self) -> Option<u32> {
        let ours = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
        let ours: Vec<_> = ours.map(|group| group.as_raw()).collect();
        self.key_group.filter(|group| !geteuid().is_root() && !ours.contains(group))
    }
}
