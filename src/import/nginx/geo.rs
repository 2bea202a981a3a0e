//! What nginx decides by the client's address: `geo`, and the order of `allow` and `deny`.

use std::net::Ipv4Addr;

use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net, Ipv4Subnets, Ipv6Net};

use super::stream::{block_invalid, is_known};
use super::syntax::Directive;
use crate::import::logic::{Clients, Decision, ipv4_within, parse_clients};
use crate::import::proxy::UNIX_PEER;
use crate::import::source::Source;

/// The variable's value for each client. `None` if an entry can't be read, which has then been reported.
pub fn read_geo<'a>(geo: &'a Directive, source: &Source) -> Option<Decision<&'a str>> {
    let Source { report, solver, .. } = source;
    let mut default = "";
    let mut has_ranges = false;
    // The longer prefix wins, or the later range.
    let mut networks = HashMap::default();
    for (at, entry) in geo.block.iter().enumerate() {
        match (entry.name(), entry.arguments()) {
            _ if entry.missing.is_some() && !is_known(entry, report) => return None,
            ("ranges", []) => has_ranges = true,
            ("volatile", []) => {}
            // To nginx, `default` is another word for these two networks.
            ("default", [value]) => {
                default = value;
                everyone().filter(|_| !has_ranges).for_each(|all| _ = networks.remove(&all));
            }
            ("delete", [network]) if !has_ranges => {
                let network = parse_clients(network).or_else(|| block_invalid(entry, report))?;
                networks.remove(&network);
                networks.extend((network.prefix_len() == 0).then_some((network, (0, ""))));
            }
            (range, [value]) if has_ranges => {
                let ends =
                    range.split_once('-').and_then(|(a, b)| a.parse::<Ipv4Addr>().ok().zip(b.parse().ok()));
                let (first, last) = ends.or_else(|| block_invalid(entry, report))?;
                networks.extend(Ipv4Subnets::new(first, last, 0).map(|it| (IpNet::V4(it), (at, &**value))));
            }
            (network, [value]) => {
                let network = parse_clients(network).or_else(|| block_invalid(entry, report))?;
                networks.insert(network, (network.prefix_len().into(), value));
            }
            _ => return block_invalid(entry, report),
        }
        report.carry(entry.place);
    }

    Some(Decision::by_networks(networks, default, solver))
}

/// The clients whom a list of `allow` and `deny` admits. The first line that names a client decides.
pub fn admitted_by(rules: &[&Directive], source: &Source) -> Option<Clients> {
    let solver = &source.solver;
    let mut admitted = Clients::EVERYONE;
    for run in rules.chunk_by(|a, b| a.name() == b.name()).rev() {
        let named = named_by(run, source)?;
        admitted = match run[0].name() {
            "allow" => solver.either(admitted, named),
            _ => solver.without(admitted, named),
        };
    }
    Some(admitted)
}

/// Without a rule for IPv4, nginx judges the IPv4 clients of an IPv6 socket by the rules for IPv6.
pub fn takes_ipv4_for_ipv6(rules: &[&Directive]) -> bool {
    let mut networks = rules.iter().map(|rule| parse_clients(rule.argument(0)));
    rules.iter().all(|rule| rule.argument(0).contains(':'))
        && networks.any(|it| it.as_ref().and_then(ipv4_within).is_some())
}

fn everyone() -> impl Iterator<Item = IpNet> {
    [Ipv4Net::default().into(), Ipv6Net::default().into()].into_iter()
}

/// The clients that the one argument of each directive names.
pub fn named_by(directives: &[&Directive], source: &Source) -> Option<Clients> {
    let mut networks = Vec::new();
    for directive in directives {
        match directive.arguments() {
            [all] if all == "all" => networks.extend(everyone()),
            [unix] if unix == "unix:" => networks.push(UNIX_PEER.into()),
            [network] if let Some(network) = parse_clients(network) => networks.push(network),
            _ => return block_invalid(directive, &source.report),
        }
        source.report.carry(directive.place);
    }
    Some(source.solver.clients(networks))
}
