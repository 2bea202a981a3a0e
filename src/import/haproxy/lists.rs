//! Matches a text against HAProxy's lists of patterns: those of an ACL, and those of a map.

use std::cmp::Reverse;

use foldhash::HashMap;
use ipnet::IpNet;

use super::sections::Config;
use crate::import::logic::{
    Case, Clients, Condition, Decision, Found, Key, Part, Shape, Table, Test, Text, ids_matching,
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
            return self.look_up_address(text, source);
        }
        let keys = self.all.iter().map(|(pattern, place)| (self.key(pattern, text, *place, report), *place));
        let table = Table::new(keys.collect(), self.ignores_case);
        if text.parts() != [Part::Alpn] {
            return table.look_up(text, solver, report);
        }
        // HAProxy tries each of the offered ids by itself.
        let case = |(at, (pattern, place)): (usize, &(&str, Place))| {
            let ids = ids_matching(pattern, |id| table.find(id, solver) == Found::At(at));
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

    fn look_up_address(&self, text: &Text, source: &Source) -> Decision<Found> {
        let Some(networks) = self.networks(&source.report) else { return Decision::always(Found::Unknown) };
        let mut ranked: Vec<_> = networks.into_iter().enumerate().collect();
        ranked.sort_by_key(|(_, network)| Reverse(network.prefix_len()));
        if text.parts() != [Part::Client] {
            let address = text.as_literal().and_then(|text| text.parse::<std::net::IpAddr>().ok());
            let found = ranked.iter().find(|(_, network)| address.is_some_and(|it| network.contains(&it)));
            return Decision::always(found.map_or(Found::Nothing, |(at, _)| Found::At(*at)));
        }
        let case = |(at, network): (usize, IpNet)| {
            let condition = Condition::from_clients(source.solver.clients(vec![network]));
            Case { condition, value: Found::At(at), place: None }
        };
        Decision::new(ranked.into_iter().map(case).collect(), Found::Nothing)
    }

    fn key(&self, pattern: &str, text: &Text, place: Place, report: &Report) -> Key {
        // snigate reads a Host without its port, and a hello's name has none.
        let without = |ports: &[&str]| {
            ports.iter().find_map(|port| pattern.strip_suffix(port)).filter(|_| text.is_name())
        };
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
            Method::Reg => {
                let bare = without(&[
                    "(:[0-9]+)?$",
                    r"(:\d+)?$",
                    "(?::[0-9]+)?$",
                    r"(?::\d+)?$",
                    "(:80)?$",
                    "(:.*)?$",
                ]);
                Key::pattern(
                    &bare.map_or(pattern.to_owned(), |bare| format!("{bare}$")),
                    self.ignores_case,
                    place,
                    report,
                )
            }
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
    let values =
        Patterns { method, ignores_case: false, all }.look_up(text, config.source).map(|found| match found {
            Found::At(at) => Some(Some(entries[*at].0.1.trim().to_owned())),
            Found::Nothing => Some(None),
            Found::Unknown => None,
        });
    if method == Method::Ip { by_value(&values, config.source) } else { values }
}

/// Joins the clients that get the same value into one case.
fn by_value<T: Clone + Eq + std::hash::Hash>(decision: &Decision<T>, source: &Source) -> Decision<T> {
    let solver = &source.solver;
    let mut cases: Vec<Case<T>> = Vec::new();
    let mut known = HashMap::default();
    let mut left = Clients::EVERYONE;
    let Some((last, others)) = decision.cases().split_last() else { return decision.clone() };
    for case in others {
        let taken = solver.both(case.condition.clients, left);
        left = solver.without(left, taken);
        let at = *known.entry(&case.value).or_insert(cases.len());
        match cases.get_mut(at) {
            Some(joined) => joined.condition.clients = solver.either(joined.condition.clients, taken),
            None => cases.push(Case { condition: Condition::from_clients(taken), ..case.clone() }),
        }
    }
    Decision::new(cases, last.value.clone())
}
