//! Checks the rules that lead to a backend by name.

use super::directory::Report;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::Placed;
use crate::manifest::tls_route::RuleSpec;
use crate::model::{Backend, Destination, Ingress, NamePattern, counted};

/// Refuses a group that one of the rule's names lacks, and a rule that would be an open proxy by accident.
pub fn check_rule<'a>(
    rule: &RuleSpec,
    destinations: impl Iterator<Item = &'a Destination>,
    ingress: &Ingress,
    report: &mut Report<'_>,
) {
    let by_name = destinations.filter_map(|to| Some((&*to.backend, to.backend.by_name.as_ref()?.groups)));
    let Some((Backend { id, .. }, group)) = by_name.max_by_key(|(_, group)| *group) else { return };
    for Placed { value: name, place } in rule.names().filter(|name| name.value.group_count() < group) {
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
    if let Some(Placed { value: name, place }) = rule.names().find(|name| !has_allow && name.value.is_broad())
    {
        report.findings.push_with(Severity::Error, || {
            let message = format!(
                "`{name}` lets any client choose the host that `{id}` dials, so the gateway would be an open proxy"
            );
            let help = "add `allow` with your clients' networks, to the rule's action or to its ingress; if it is meant for everyone, write `allow: [0.0.0.0/0, \"::/0\"]`";
            Diagnostic::error(message, help).at(place.locate())
        });
    }
}
