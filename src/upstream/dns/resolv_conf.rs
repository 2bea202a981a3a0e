//! `resolv.conf`, with the bounds and the variables that glibc adds to it.

use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use crate::sys;

const PORT: u16 = 53;
/// glibc ignores later `nameserver` lines.
const MOST_NAMESERVERS: usize = 3;

#[derive(PartialEq)]
pub struct ResolvConf {
    /// Never empty.
    pub nameservers: Vec<SocketAddr>,
    /// Without dots at the ends, so the root is the empty string.
    pub search: Vec<String>,
    pub options: resolv_conf::Config,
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
        Self { nameservers, search, options }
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
