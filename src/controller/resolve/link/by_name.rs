//! Checks the rules that lead to a backend by name.

use super::directory::Report;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::tls_route::RuleSpec;
use crate::model::{Destination, Ingress, NamePattern, counted};

/// Refuses a group that one of the rule's names lacks, and a rule that would be an open proxy by accident.
pub fn check_rule<'a>(
    rule: &RuleSpec,
    destinations: impl Iterator<Item = &'a Destination>,
    ingress: &Ingress,
    report: &mut Report<'_>,
) {
    let all =
        Vec::from_iter(destinations.filter_map(|to| Some((&to.backend.id, to.backend.by_name.as_ref()?))));
    let groups = all.iter().map(|(id, by_name)| (id, by_name.groups));
    let Some((id, group)) = groups.max_by_key(|(_, group)| *group) else { return };
    for (name, place) in rule.names().filter(|(name, _)| name.group_count() < group) {
        let (has, help) = match name {
            NamePattern::Regex(regex) => (
                format!("has {}", counted(regex.group_count(), "group")),
                "put parentheses round the part of the pattern that it stands for",
            ),
            NamePattern::Below(_) | NamePattern::Any => (
                "has only `$1`, which is what its `*` stands for".to_owned(),
                "write an `sniRegex` with a group for each part",
            ),
            NamePattern::Exact(_) | NamePattern::NoSni => {
                ("has no group".to_owned(), "match a wildcard or an `sniRegex` with a group, or write `$sni`")
            }
        };
        report.error(place, format!("an endpoint of `{id}` has `${group}`, but `{name}` {has}"), help);
    }

    let own = rule.action.spec.guards.as_deref();
    let has_allow = own.into_iter().chain([&ingress.guards]).any(|guards| guards.allow.is_some());
    let unconfined = all.iter().find(|(_, by_name)| by_name.ends_in_group).map(|(id, _)| id);
    let is_open = |name: &NamePattern| name.is_broad() || (unconfined.is_some() && name.group_count() > 0);
    if let Some((name, place)) = rule.names().find(|(name, _)| !has_allow && is_open(name)) {
        report.findings.push_with(Severity::Error, || {
            let (id, how) = match unconfined {
                Some(id) if !name.is_broad() => (id, ", since an endpoint's host ends in a group"),
                _ => (id, ""),
            };
            let message = format!(
                "`{name}` lets any client choose the host that `{id}` dials{how}, so the gateway would be an open proxy"
            );
            let help = "add `allow` with your clients' networks, to the rule's action or to its ingress; if it is meant for everyone, write `allow: [0.0.0.0/0, \"::/0\"]`";
            Diagnostic::error(message, help).at(place.locate())
        });
    }
}
