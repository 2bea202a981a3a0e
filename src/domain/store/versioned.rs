//! Changes several files of a folder in one step, as Kubernetes does for a mounted Secret: each
//! name is a link through `..data`, which is a link to one version.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::access::FileAccess;
use super::interface::{ACCOUNT, CA_KEY, Files, KEY};

pub const CURRENT: &str = "..data";
const VERSION_PREFIX: &str = "..version-";

/// A kill at any moment leaves all the old files or all the new.
pub fn write_atomically(folder: &Path, files: &Files, access: FileAccess) -> io::Result<()> {
    create_folders(folder, access)?;
    let through_current = |name: &str| Path::new(CURRENT).join(name);
    let is_ours =
        |name: &str| fs::read_link(folder.join(name)).is_ok_and(|target| target == through_current(name));
    // Plain files, as a restored backup has, first become a version with the same content.
    let strays: Vec<_> = files.keys().filter(|name| !is_ours(name)).collect();
    if strays.iter().any(|name| folder.join(name).exists()) {
        let present = files.keys().filter(|name| folder.join(name).exists());
        let present = present
            .map(|name| Ok((name.clone(), fs::read(folder.join(name))?)))
            .collect::<io::Result<_>>()?;
        set_aside_copied_link(folder)?;
        publish(folder, &present, access)?;
    }
    // Until there is a version these links lead nowhere, which reads as no file.
    for name in strays {
        replace_link(&through_current(name), &folder.join(name), access)?;
    }
    let previous = fs::read_link(folder.join(CURRENT)).ok();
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

/// A copy that followed links has made a folder of `..data`, which no link can be renamed over.
fn set_aside_copied_link(folder: &Path) -> io::Result<()> {
    match fs::symlink_metadata(folder.join(CURRENT)) {
        Ok(metadata) if metadata.is_dir() => fs::rename(
            folder.join(CURRENT),
            folder.join(format!("{VERSION_PREFIX}{}", rand::random::<u64>())),
        ),
        _ => Ok(()),
    }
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
pub fn draft(
    parent: &Path,
    prefix: &str,
    files: &Files,
    access: FileAccess,
) -> io::Result<tempfile::TempDir> {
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
    let missing: Vec<_> = folder
        .ancestors()
        .take_while(|ancestor| !ancestor.as_os_str().is_empty() && !ancestor.exists())
        .collect();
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
