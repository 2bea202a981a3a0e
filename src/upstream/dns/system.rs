//! `/etc/hosts` and `/etc/resolv.conf`, read again as they change.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::resolv_conf::ResolvConf;
use crate::sys;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;

/// Unlike inotify, polling sees a file that is mounted over or whose link is repointed, and a new host name.
const POLL: Duration = Duration::from_secs(1);

/// The addresses of each name, which is in lower case. A trailing dot is part of a name here.
type HostsFile = HashMap<String, Vec<IpAddr>>;

pub struct SystemFiles {
    pub hosts: HostsFile,
    pub conf: Arc<ResolvConf>,
}

impl SystemFiles {
    /// Reads the files now, and keeps the result up to date for as long as the task lives.
    pub fn watch(nameservers: Vec<SocketAddr>, runtime: &Handle) -> (watch::Receiver<Self>, Task) {
        let mut hosts_file = PolledFile { path: "/etc/hosts", stamp: None };
        let mut conf_file = PolledFile { path: "/etc/resolv.conf", stamp: None };
        let mut conf_text = conf_file.read_if_changed().unwrap_or_default();
        let (sender, receiver) = watch::channel(Self {
            hosts: parse_hosts(&hosts_file.read_if_changed().unwrap_or_default()),
            conf: ResolvConf::new(&conf_text, &nameservers).into(),
        });
        let poll = runtime.spawn(async move {
            loop {
                tokio::time::sleep(POLL).await;
                conf_text = conf_file.read_if_changed().unwrap_or(conf_text);
                let conf = ResolvConf::new(&conf_text, &nameservers).into();
                sender.send_if_modified(|files| std::mem::replace(&mut files.conf, conf) != files.conf);
                if let Some(hosts) = hosts_file.read_if_changed().as_deref().map(parse_hosts) {
                    sender
                        .send_if_modified(|files| std::mem::replace(&mut files.hosts, hosts) != files.hosts);
                }
            }
        });
        (receiver, poll.into())
    }
}

/// A line that doesn't start with an address is skipped, and the others count.
fn parse_hosts(text: &str) -> HostsFile {
    let mut hosts = HostsFile::new();
    for line in text.lines() {
        let mut words = line.split_once('#').map_or(line, |(entry, _)| entry).split_ascii_whitespace();
        let Some(Ok(ip)) = words.next().map(str::parse) else { continue };
        for name in words {
            hosts.entry(name.to_ascii_lowercase()).or_default().push(ip);
        }
    }
    hosts
}

struct PolledFile {
    path: &'static str,
    /// The device, inode, length and time of change that it had when it was last read.
    stamp: Option<(u64, u64, u64, i64, i64)>,
}

impl PolledFile {
    /// A file that can't be read counts as empty, unless the cause may pass.
    fn read_if_changed(&mut self) -> Option<String> {
        let stamp = fs::metadata(self.path)
            .map(|file| (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
            .unwrap_or_default();
        if self.stamp == Some(stamp) {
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
        self.stamp = Some(stamp);
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
