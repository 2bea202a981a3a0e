//! The folder that the binary runs in.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;

use super::{Output, run, snigate};

/// A temporary working directory, in which the default `--config` finds `config/`.
pub struct Folder(TempDir);

impl Folder {
    /// The file that holds a test's manifests, unless it says otherwise.
    pub const MAIN: &str = "config/main.yaml";

    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with(manifests: impl AsRef<[u8]>) -> Self {
        let folder = Self::empty();
        folder.write(Self::MAIN, manifests);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes in place, making folders as needed.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.with_parents(name), content).unwrap();
    }

    /// Writes a hidden file beside `name` and renames it into place.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.with_parents(name);
        let draft = path.with_file_name(".draft");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// Makes `name` a symlink to `target`, in one step even if it is one already.
    pub fn link(&self, name: &str, target: &str) {
        let path = self.with_parents(name);
        let draft = path.with_file_name(".draft-link");
        symlink(target, &draft).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// Runs `snigate ARGS` here.
    #[track_caller]
    pub fn snigate(&self, args: &[&str]) -> Output {
        run(snigate().args(args).current_dir(&self.0))
    }

    #[track_caller]
    pub fn check(&self) -> Output {
        self.snigate(&["check"])
    }

    /// The route and rule that `explain ARGS` chooses, as `route#rule`, or `none`.
    #[track_caller]
    pub fn choice(&self, args: &[&str]) -> String {
        let output = self.snigate(&[&["explain", "--json"], args].concat());
        let json = output.json();
        match (json.get("route"), json.get("rule")) {
            (Some(Value::String(route)), Some(Value::Number(rule))) => {
                output.exits(0);
                format!("{route}#{rule}")
            }
            (Some(Value::Null), Some(Value::Null)) => {
                output.exits(1);
                "none".to_owned()
            }
            _ => panic!("neither a match nor a miss\n{output}"),
        }
    }

    fn with_parents(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
