//! The hosts file.

use std::collections::HashMap;
use std::net::IpAddr;

#[derive(Default, PartialEq)]
pub struct Hosts(HashMap<Box<str>, Vec<IpAddr>>);

impl Hosts {
    /// A line that doesn't start with an address is skipped, and the others count.
    pub fn parse(text: &str) -> Self {
        let mut hosts = Self::default();
        for line in text.lines() {
            let mut words = line.split_once('#').map_or(line, |(entry, _)| entry).split_ascii_whitespace();
            let Some(Ok(ip)) = words.next().map(str::parse) else { continue };
            for name in words {
                hosts.0.entry(name.to_ascii_lowercase().into()).or_default().push(ip);
            }
        }
        hosts
    }

    /// The addresses on every line that has `name`, which is in lower case. A trailing dot is part of a name here.
    pub fn get(&self, name: &str) -> Option<&[IpAddr]> {
        self.0.get(name).map(Vec::as_slice)
    }
}
