//! Matches a text against HAProxy's lists of patterns: those of an ACL, and those of a map.

use std::cmp::Reverse;
use std::net::IpAddr;

use ipnet::IpNet;

use super::sections::Config;
use crate::import::logic::{
    Case, Condition, Decision, Found, Key, Part, Shape, Table, Test, Text, ids_matching, ipv4_within,
    parse_clients,
};
use crate::import::report::{Place, Report};
use crate::import::source::Source;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Str,
    Beg,
    End,
    Sub,
    Dom,
    Reg,
    Ip,
    Bin,
    Int,
    Bool,
    Found,
}

impl Method {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "str" => Self::Str,
            "beg" => Self::Beg,
            "end" => Self::End,
            "sub" => Self::Sub,
            "dom" => Self::Dom,
            "reg" => Self::Reg,
            "ip" => Self::Ip,
            "bin" => Self::Bin,
            "int" => Self::Int,
            "bool" => Self::Bool,
            "found" => Self::Found,
            _ => return None,
        })
    }

    /// From what follows `map` in a converter's name.
    pub fn of_map(suffix: &str) -> Option<Self> {
        if suffix.is_empty() { Some(Self::Str) } else { Self::parse(suffix.strip_prefix('_')?) }
    }
}

pub struct Patterns<'a> {
    pub method: Method,
    pub ignores_case: bool,
    pub all: Vec<(&'a str, Place)>,
}

impl Patterns<'_> {
    /// The first that matches.
    pub fn look_up(&self, text: &Text, source: &Source) -> Decision<Found> {
        let Source { report, solver, .. } = source;
        if self.method == Method::Ip {
            return Decision::always(self.find_address(text, report));
        }
        let keys = self.all.iter().map(|(pattern, place)| (self.key(pattern, *place, report), *place));
        let table = Table::new(keys.collect(), self.ignores_case);
        if text.parts() != [Part::Alpn] {
            return table.look_up(text, solver, report);
        }
        // HAProxy tries each of the offered ids by itself.
        let case = |(at, (pattern, place)): (usize, &(&str, Place))| {
            let spellings = match table.key(at) {
                (Key::Pattern(pattern), _) => pattern.spellings().unwrap_or_default(),
                _ => vec![(*pattern).to_owned()],
            };
            let ids = ids_matching(&spellings, |id| table.find(id, solver) == Found::At(at));
            if self.method != Method::Str {
                let help = "add any other id that your clients send to `alpn` and `extraAlpn`";
                report.note(
                    *place,
                    "this is carried for the ALPN ids that it spells out, and for registered ones",
                    help,
                );
            }
            match table.key(at) {
                (Key::Unknown, _) => {
                    Some(Case { condition: Condition::always(), value: Found::Unknown, place: None })
                }
                _ if ids.is_empty() => None,
                _ => Some(Case {
                    condition: Condition::of(Test::Alpn(ids.into())),
                    value: Found::At(at),
                    place: Some(*place),
                }),
            }
        };
        Decision::new(self.all.iter().enumerate().filter_map(case).collect(), Found::Nothing)
    }

    /// `None` if one is no network, which has then been reported.
    pub fn networks(&self, report: &Report) -> Option<Vec<IpNet>> {
        let network = |(pattern, place): &(&str, Place)| {
            parse_clients(pattern).or_else(|| {
                report.block(
                    *place,
                    "this is no IP address or network",
                    "write the addresses, and import again",
                );
                None
            })
        };
        self.all.iter().map(network).collect()
    }

    /// For an address that is fixed. The longest prefix wins.
    fn find_address(&self, text: &Text, report: &Report) -> Found {
        let Some(networks) = self.networks(report) else { return Found::Unknown };
        let address = text.as_literal().and_then(|text| text.parse::<IpAddr>().ok());
        let holding = networks
            .iter()
            .enumerate()
            .filter(|(_, it)| address.is_some_and(|address| it.contains(&address)));
        holding
            .min_by_key(|(_, network)| Reverse(network.prefix_len()))
            .map_or(Found::Nothing, |(at, _)| Found::At(at))
    }

    fn key(&self, pattern: &str, place: Place, report: &Report) -> Key {
        let shape = |before, after| Key::Shape(Shape::new(before, pattern, after));
        match self.method {
            Method::Beg => shape(false, true),
            Method::End => shape(true, false),
            Method::Sub => shape(true, true),
            Method::Dom => {
                let labels =
                    regex_syntax::escape(pattern.trim_matches(['.', '/', '?', ':'])).replace(r"\-", "-");
                Key::pattern(&format!(r"^(?:.*\.)?{labels}(?:\..*)?$"), self.ignores_case, place, report)
            }
            Method::Reg => Key::pattern(pattern, self.ignores_case, place, report),
            _ => Key::exact(pattern),
        }
    }
}

/// The value that a map gives for `text`, if it has one. The outer `None` stands for what can't be told.
pub fn read_map(
    config: &Config<'_>,
    text: &Text,
    method: Method,
    file: &str,
    place: Place,
) -> Decision<Option<Option<String>>> {
    let Some(entries) = config.list(file, place) else { return Decision::always(None) };
    let mut entries: Vec<_> = entries
        .iter()
        .map(|entry| (entry.text.split_once([' ', '\t']).unwrap_or((&entry.text, "")), entry.place))
        .collect();
    if method == Method::Beg {
        // These are kept in a tree, in which the longest start wins.
        entries.sort_by_key(|((key, _), _)| Reverse(key.len()));
    }
    let all = entries.iter().map(|((key, _), place)| (*key, *place)).collect();
    let patterns = Patterns { method, ignores_case: false, all };
    let value = |at: usize| Some(Some(entries[at].0.1.trim().to_owned()));
    if method == Method::Ip && text.parts() == [Part::Client] {
        let Some(networks) = patterns.networks(&config.source.report) else { return Decision::always(None) };
        // Of two lines for one network, the first holds.
        let lines = networks.into_iter().enumerate().rev();
        let implied = lines.clone().filter_map(|(at, network)| Some((at, ipv4_within(&network)?)));
        let ranked =
            implied.chain(lines).map(|(at, network)| (network, (network.prefix_len().into(), value(at))));
        return Decision::by_networks(ranked.collect(), Some(None), &config.source.solver);
    }
    patterns.look_up(text, config.source).map(|found| match found {
        Found::At(at) => value(*at),
        Found::Nothing => Some(None),
        Found::Unknown => None,
    })
}
