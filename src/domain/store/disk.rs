//! Writes files to the disk: several in one step, and each with its owner and mode.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid, getgroups};
use tempfile::TempDir;

use super::{ACCOUNT, CA_KEY, Files, KEY};

pub const CURRENT: &str = "..data";
const VERSION_PREFIX: &str = "..version-";

/// Who owns what is written to a folder, and who else may read its keys.
#[derive(Clone, Copy, Default)]
pub struct FileAccess {
    /// The user and group that new files are given to.
    owner: Option<(u32, u32)>,
    key_group: Option<u32>,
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
            let why = format!("can't give a key to `--key-group` {group}: {error}");
            io::Error::new(error.kind(), format!("{why}; add snigate's user to that group"))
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

/// Changes several files in one step, as Kubernetes does for a mounted Secret: each name is a link through
/// `..data`, which is a link to one version. A kill at any moment leaves all the old files or all the new.
pub fn write_atomically(folder: &Path, files: &Files, access: FileAccess) -> io::Result<()> {
    create_folders(folder, access)?;
    let current = folder.join(CURRENT);
    let through_current = |name: &str| Path::new(CURRENT).join(name);
    let is_ours =
        |name: &str| fs::read_link(folder.join(name)).is_ok_and(|target| target == through_current(name));
    // Plain files, as a restored backup has, first become a version with the same content.
    let strays: Vec<_> = files.keys().filter(|name| !is_ours(name)).collect();
    if strays.iter().any(|name| folder.join(name).exists()) {
        let mut present = Files::new();
        for name in files.keys().filter(|name| folder.join(name).exists()) {
            present.insert(name.clone(), fs::read(folder.join(name))?);
        }
        // A copy that followed links has made a folder of `..data`, which no link can be renamed over.
        if fs::symlink_metadata(&current).is_ok_and(|metadata| metadata.is_dir()) {
            fs::rename(&current, folder.join(format!("{VERSION_PREFIX}{}", rand::random::<u64>())))?;
        }
        publish(folder, &present, access)?;
    }
    // Until there is a version these links lead nowhere, which reads as no file.
    for name in strays {
        replace_link(&through_current(name), &folder.join(name), access)?;
    }
    let previous = fs::read_link(&current).ok();
    let version = publish(folder, files, access)?;

    for entry in fs::read_dir(folder)?.flatten() {
        let name = PathBuf::from(entry.file_name());
        let text = name.to_string_lossy();
        // The previous version stays, for whoever is in the middle of reading it.
        if text.starts_with(VERSION_PREFIX) && name != version && Some(&name) != previous.as_ref() {
            let _ = fs::remove_dir_all(entry.path());
        } else if is_ours(&text) && !files.contains_key(&*text) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// Makes a plain file of one that is in a version, without reading it, so that it outlasts the version.
pub fn detach(folder: &Path, name: &str) -> io::Result<()> {
    let link = folder.join(name);
    let draft = folder.join("..link");
    if !(fs::read_link(&link).is_ok_and(|target| target.starts_with(CURRENT)) && link.exists()) {
        return Ok(());
    }
    let _ = fs::remove_file(&draft);
    fs::hard_link(folder.join(CURRENT).join(name), &draft)?;
    fs::rename(draft, link)
}

/// Makes a new version the current one, and gives its name.
fn publish(folder: &Path, files: &Files, access: FileAccess) -> io::Result<PathBuf> {
    let draft = draft(folder, VERSION_PREFIX, files, access)?;
    let version = PathBuf::from(draft.path().file_name().unwrap_or_default());
    replace_link(&version, &folder.join(CURRENT), access)?;
    let _ = draft.keep();
    File::open(folder)?.sync_all()?;
    Ok(version)
}

/// A new folder in `parent` whose files are on the disk. It is removed again unless it is kept.
pub fn draft(parent: &Path, prefix: &str, files: &Files, access: FileAccess) -> io::Result<TempDir> {
    let draft = tempfile::Builder::new().prefix(prefix).tempdir_in(parent)?;
    fs::set_permissions(draft.path(), Permissions::from_mode(0o755))?;
    for (name, content) in files {
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(draft.path().join(name))?;
        let is_secret = [KEY, CA_KEY, ACCOUNT].contains(&name.as_str());
        file.set_permissions(Permissions::from_mode(if is_secret { 0o600 } else { 0o644 }))?;
        access.own_file(&file)?;
        if name == KEY {
            access.share(&file)?;
        }
        file.write_all(content)?;
        file.sync_all()?;
    }
    access.own(draft.path())?;
    File::open(draft.path())?.sync_all()?;
    Ok(draft)
}

/// Whatever the umask, a workload under another user can pass through the new folders; keys have modes of their own.
pub fn create_folders(folder: &Path, access: FileAccess) -> io::Result<()> {
    let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
    let missing: Vec<_> = folder.ancestors().take_while(is_missing).collect();
    fs::create_dir_all(folder)?;
    for made in missing {
        fs::set_permissions(made, Permissions::from_mode(0o755))?;
        access.own(made)?;
    }
    Ok(())
}

fn replace_link(target: &Path, link: &Path, access: FileAccess) -> io::Result<()> {
    let draft = link.with_file_name("..link");
    let _ = fs::remove_file(&draft);
    symlink(target, &draft)?;
    access.own(&draft)?;
    fs::rename(draft, link)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(names: &[&str], content: &str) -> Files {
        names.iter().map(|name| ((*name).to_owned(), content.into())).collect()
    }

    #[test]
    fn versions_replace_plain_files_and_leave_a_workloads_own_alone() {
        let folder = tempfile::tempdir().unwrap();
        let read = |name: &str| fs::read_to_string(folder.path().join(name)).ok();
        for name in ["tls.crt", "tls.csr"] {
            fs::write(folder.path().join(name), "plain").unwrap();
        }
        fs::create_dir(folder.path().join(CURRENT)).unwrap();
        for round in ["one", "two", "three"] {
            write_atomically(folder.path(), &files(&["tls.crt", KEY], round), FileAccess::default()).unwrap();
            assert_eq!([read("tls.crt"), read(KEY)], [Some(round.to_owned()), Some(round.to_owned())]);
        }
        assert_eq!(fs::metadata(folder.path().join(KEY)).unwrap().permissions().mode() & 0o777, 0o600);

        write_atomically(folder.path(), &files(&["tls.crt"], "four"), FileAccess::default()).unwrap();
        assert_eq!([read(KEY), read("tls.csr")], [None, Some("plain".to_owned())]);
        // The two files, `..data`, and two versions.
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
    }
}
