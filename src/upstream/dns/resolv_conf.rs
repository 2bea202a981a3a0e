//! `resolv.conf`, with the defaults, the bounds and the variables that glibc adds to it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use crate::sys;

const PORT: u16 = 53;
/// Later `nameserver` lines don't count.
const MOST_NAMESERVERS: usize = 3;

#[derive(PartialEq)]
pub struct ResolvConf {
    /// Never empty.
    pub nameservers: Vec<SocketAddr>,
    /// Without dots at the ends, so the root is the empty string.
    pub search: Vec<String>,
    pub ndots: usize,
    timeout_seconds: usize,
    pub attempts: usize,
    pub rotate: bool,
    pub edns0: bool,
    pub use_tcp: bool,
    pub single_request: bool,
    pub no_aaaa: bool,
    pub no_tld_query: bool,
}

impl ResolvConf {
    /// `nameservers` replace the file's, if there are any.
    pub fn new(text: &str, nameservers: &[SocketAddr]) -> Self {
        let mut conf = Self {
            nameservers: Vec::new(),
            search: Vec::new(),
            ndots: 1,
            timeout_seconds: 5,
            attempts: 2,
            rotate: false,
            edns0: false,
            use_tcp: false,
            single_request: false,
            no_aaaa: false,
            no_tld_query: false,
        };
        // A keyword counts only at the very start of a line.
        for (keyword, rest) in text.lines().filter_map(|line| line.split_once([' ', '\t'])) {
            let mut words = rest.split_ascii_whitespace();
            match keyword {
                _ if rest.trim_ascii().is_empty() => {}
                "nameserver" => conf.nameservers.extend(words.next().and_then(nameserver)),
                "domain" => conf.search = words.take(1).map(domain).collect(),
                "search" => conf.search = words.map(domain).collect(),
                "options" => conf.set_options(rest),
                _ => {}
            }
        }
        if let Ok(list) = std::env::var("LOCALDOMAIN") {
            conf.search = list.split_ascii_whitespace().map(domain).collect();
        } else if conf.search.is_empty() {
            conf.search.extend(sys::host::name().split_once('.').map(|(_, parent)| domain(parent)));
        }
        conf.set_options(&std::env::var("RES_OPTIONS").unwrap_or_default());
        conf.nameservers.truncate(MOST_NAMESERVERS);
        if !nameservers.is_empty() {
            conf.nameservers = nameservers.to_vec();
        } else if conf.nameservers.is_empty() {
            conf.nameservers.push((Ipv4Addr::LOCALHOST, PORT).into());
        }
        conf
    }

    /// How long the nameserver at this place in the list has to answer. glibc gives the later ones a share.
    pub fn timeout(&self, place: usize) -> Duration {
        let seconds = match (place, self.nameservers.len()) {
            (1.., count @ ..=MOST_NAMESERVERS) => (self.timeout_seconds << place) / count,
            _ => self.timeout_seconds,
        };
        Duration::from_secs(seconds.max(1) as u64)
    }

    fn set_options(&mut self, options: &str) {
        for option in options.split_ascii_whitespace() {
            let (name, value) = option.split_once(':').unwrap_or((option, ""));
            let digits = value.bytes().take_while(u8::is_ascii_digit);
            let number = digits.fold(0, |number, digit| (number * 10 + usize::from(digit - b'0')).min(100));
            match name {
                "ndots" => self.ndots = number.min(15),
                "timeout" => self.timeout_seconds = number.min(30),
                "attempts" => self.attempts = number.min(5),
                "rotate" => self.rotate = true,
                "edns0" => self.edns0 = true,
                "use-vc" => self.use_tcp = true,
                "single-request" | "single-request-reopen" => self.single_request = true,
                "no-aaaa" => self.no_aaaa = true,
                "no-tld-query" | "no_tld_query" => self.no_tld_query = true,
                _ => {}
            }
        }
    }
}

fn domain(word: &str) -> String {
    word.trim_matches('.').to_ascii_lowercase()
}

fn nameserver(word: &str) -> Option<SocketAddr> {
    let Some((ip, zone)) = word.split_once('%') else {
        return Some((word.parse::<IpAddr>().ok()?, PORT).into());
    };
    let scope = sys::host::interface_index(zone).unwrap_or(0);
    Some(SocketAddrV6::new(ip.parse().ok()?, PORT, 0, scope).into())
}
