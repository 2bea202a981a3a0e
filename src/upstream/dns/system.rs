//! `/etc/hosts` and `/etc/resolv.conf`, read again as they change.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::model::{DnsSettings, Family};
use crate::sys;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;

/// Unlike inotify, polling sees a file that is mounted over or whose link is repointed, and a new host name.
const POLL: Duration = Duration::from_secs(1);
const PORT: u16 = 53;
/// glibc ignores later `nameserver` lines.
const MOST_NAMESERVERS: usize = 3;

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

/// `resolv.conf`, with the bounds and the variables that glibc adds to it.
#[derive(Clone, PartialEq)]
pub struct ResolvConf {
    /// Never empty.
    pub nameservers: Vec<SocketAddr>,
    /// Without dots at the ends, so the root is the empty string.
    pub search: Vec<String>,
    pub options: resolv_conf::Config,
    /// The only family to ask for.
    pub family: Option<Family>,
}

impl ResolvConf {
    /// `nameservers` replace the file's, if there are any.
    pub fn new(text: &str, nameservers: &[SocketAddr]) -> Self {
        // glibc passes over a line that is indented or has no value, and the crate doesn't.
        let lines = text.lines().filter(|line| !line.starts_with([' ', '\t']) && value(line).is_some());
        let variable = format!("options {}", env::var("RES_OPTIONS").unwrap_or_default());
        let text = Vec::from_iter(lines.clone().chain([&*variable])).join("\n");
        let (mut options, _unknown_lines) = resolv_conf::Config::parse_with_errors(text.as_bytes());
        options.ndots = options.ndots.min(15);
        options.timeout = options.timeout.min(30);
        options.attempts = options.attempts.min(5);

        let mut search: Vec<_> = options.get_last_search_or_domain().map(|name| domain(name)).collect();
        if let Ok(list) = env::var("LOCALDOMAIN") {
            search = list.split_ascii_whitespace().map(domain).collect();
        } else if search.is_empty() {
            search.extend(options.get_system_domain().as_deref().map(domain));
        }

        let mut nameservers = nameservers.to_vec();
        if nameservers.is_empty() {
            nameservers.extend(lines.filter_map(nameserver).take(MOST_NAMESERVERS));
        }
        if nameservers.is_empty() {
            nameservers.push((Ipv4Addr::LOCALHOST, PORT).into());
        }
        Self { nameservers, search, options, family: None }
    }

    /// With a backend's own settings.
    pub fn with(self: Arc<Self>, settings: &DnsSettings) -> Arc<Self> {
        if *settings == DnsSettings::default() {
            return self;
        }
        let mut own = Self { family: settings.family, ..Self::clone(&self) };
        if !settings.nameservers.is_empty() {
            own.nameservers = settings.nameservers.to_vec();
        }
        own.into()
    }

    /// How long the nameserver at this place in the list has to answer. glibc gives the later ones a share.
    pub fn timeout(&self, place: usize) -> Duration {
        let seconds = match (place, self.nameservers.len()) {
            (1.., count @ ..=MOST_NAMESERVERS) => (self.options.timeout << place) / count as u32,
            _ => self.options.timeout,
        };
        Duration::from_secs(seconds.max(1).into())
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

fn value(line: &str) -> Option<&str> {
    line.split_ascii_whitespace().nth(1)
}

fn domain(word: &str) -> String {
    word.trim_matches('.').to_ascii_lowercase()
}

/// The crate would drop a nameserver on an interface such as `br-lan` or `eth0.7`.
fn nameserver(line: &str) -> Option<SocketAddr> {
    let address = value(line).filter(|_| line.split([' ', '\t']).next() == Some("nameserver"))?;
    let Some((ip, zone)) = address.split_once('%') else {
        return Some((address.parse::<IpAddr>().ok()?, PORT).into());
    };
    Some(SocketAddrV6::new(ip.parse().ok()?, PORT, 0, sys::interface_index(zone).unwrap_or(0)).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nameserver_may_be_on_an_interface_of_any_name() {
        let conf = ResolvConf::new("nameserver fe80::1%br-lan.7\nnameserver fe80::2%3\n", &[]);
        assert_eq!(conf.nameservers, ["[fe80::1]:53", "[fe80::2%3]:53"].map(|text| text.parse().unwrap()));
    }
}
