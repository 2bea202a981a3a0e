//! The machine's files about names, read again as they change.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::hosts::Hosts;
use super::resolv_conf::ResolvConf;
use crate::sys;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;

/// Polling also sees a file that is mounted over, or whose link is repointed, and a new host name.
const POLL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct System {
    pub hosts: Arc<Hosts>,
    pub conf: Arc<ResolvConf>,
}

impl System {
    /// Reads the files now, and keeps the result up to date for as long as the task lives.
    pub fn watch(nameservers: Vec<SocketAddr>, runtime: &Handle) -> (watch::Receiver<Self>, Task) {
        let [mut hosts_file, mut conf_file] =
            ["/etc/hosts", "/etc/resolv.conf"].map(|path| File { path, read_at: None });
        let mut conf_text = conf_file.read_if_changed().unwrap_or_default();
        let (sender, receiver) = watch::channel(Self {
            hosts: Hosts::parse(&hosts_file.read_if_changed().unwrap_or_default()).into(),
            conf: ResolvConf::new(&conf_text, &nameservers).into(),
        });
        let poll = runtime.spawn(async move {
            loop {
                tokio::time::sleep(POLL).await;
                conf_text = conf_file.read_if_changed().unwrap_or(conf_text);
                let conf = ResolvConf::new(&conf_text, &nameservers);
                let hosts = hosts_file.read_if_changed().map(|text| Hosts::parse(&text));
                sender.send_if_modified(|system| {
                    let hosts_changed = hosts.is_some_and(|hosts| update(&mut system.hosts, hosts));
                    update(&mut system.conf, conf) || hosts_changed
                });
            }
        });
        (receiver, poll.into())
    }
}

fn update<T: PartialEq>(current: &mut Arc<T>, new: T) -> bool {
    let differs = **current != new;
    if differs {
        *current = Arc::new(new);
    }
    differs
}

struct File {
    path: &'static str,
    read_at: Option<Version>,
}

/// A file's device, inode, length and time of change.
type Version = (u64, u64, u64, i64, i64);

impl File {
    /// A file that can't be read counts as empty, unless the cause may pass.
    fn read_if_changed(&mut self) -> Option<String> {
        let version = fs::metadata(self.path)
            .map(|file| (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
            .unwrap_or_default();
        if self.read_at == Some(version) {
            return None;
        }
        let bytes = match fs::read(self.path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(error) => {
                throttled!(warn, path = self.path, %error, "can't read a file of the resolver");
                if sys::is_shortage(&error) || error.raw_os_error() == Some(libc::EIO) {
                    return None;
                }
                Vec::new()
            }
        };
        self.read_at = Some(version);
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
