//! Not knowing is not "none": a Domain stays in force while a skipped file may be where it is.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::history::{Gap, Gaps, History};
use crate::domain::store::{Record, Recorded};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::hostname::Hostname;
use crate::model::text::Shown;
use crate::model::{DeclaredDomain, Domain, ObjectName, Owner, Reason};

/// Marks the Domains that are on record, and adds a placeholder for each one that is missing and may only be skipped.
/// Gives the load in which each of those was last seen.
pub fn restore(
    domains: &mut Vec<DeclaredDomain>,
    record: &Record,
    gaps: &Gaps,
    served: &History,
) -> Result<HashMap<ObjectName, u64>, Box<Diagnostic>> {
    if let (Some(why), false, 0) = (&record.unreadable, gaps.is_empty(), served.load) {
        let message = format!(
            "a file is skipped, and the record of the hosts that must stay closed can't be read: {why}"
        );
        return Err(Diagnostic::error(
            message,
            "fix that file, restore the record, or give another `--state-dir`",
        )
        .into());
    }
    for declared in domains.iter_mut() {
        declared.on_record |= record.has_granted(&declared.domain);
    }
    pass_claims_to_renamed(domains, record);
    let mut present: HashSet<_> = domains.iter().map(|declared| declared.domain.name.clone()).collect();
    let mut last_seen = HashMap::new();
    // A process without Domains leaves the stored record alone, but it has seen that they are gone.
    let may_be_in_force = served.load == 0 || served.has_domains;
    for (name, host, recorded @ &Recorded { granted, enforced, seen_in }) in
        record.iter().filter(|_| may_be_in_force)
    {
        if present.contains(name) {
            continue;
        }
        let Some((path, _)) = gaps.iter().find(|(_, gap)| may_declare(gap, name, host, recorded)) else {
            continue;
        };
        let domain = Domain::placeholder(name.clone(), host.clone(), enforced);
        domains.push(skipped(domain, "it is on record, and may be", path, granted));
        present.insert(name.clone());
        last_seen.insert(name.clone(), seen_in);
    }
    for (path, (_, file)) in gaps.iter().filter_map(|(path, gap)| Some((path, gap.content.as_ref()?))) {
        for new in file.domains.iter().filter(|domain| domain.mtls && present.insert(domain.name.clone())) {
            domains.push(skipped(
                Domain::placeholder(new.name.clone(), new.host.clone(), true),
                "it is",
                path,
                false,
            ));
        }
    }
    Ok(last_seen)
}

fn skipped(domain: Domain, subject: &str, path: &Path, on_record: bool) -> DeclaredDomain {
    let cause = format!("{subject} in {}, which is skipped", Shown(&path.to_string_lossy()));
    let owner = Owner::Absent(Reason::new(cause, "fix or remove that file"));
    DeclaredDomain { domain, owner, created: None, on_record }
}

/// An enforced Domain that takes the place of one in its namespace has that one's claim, so a new name opens no host.
fn pass_claims_to_renamed(domains: &mut [DeclaredDomain], record: &Record) {
    let declared: HashSet<_> =
        domains.iter().map(|declared| (&declared.domain.name, &declared.domain.host)).collect();
    let left = record
        .iter()
        .filter(|(name, host, was)| was.granted && was.enforced && !declared.contains(&(*name, *host)));
    let left: HashMap<_, _> = left.map(|(name, host, _)| (host, name.namespace())).collect();
    for DeclaredDomain { domain, on_record, .. } in domains {
        *on_record |= domain.mtls && left.get(&domain.host) == Some(&domain.name.namespace());
    }
}

/// A file that was broken in the same way while the Domain was elsewhere, and doesn't mention its host, is not where it
/// has gone. So one tenant's lasting mistake doesn't keep others from removing their Domains.
fn may_declare(gap: &Gap, name: &ObjectName, host: &Hostname, recorded: &Recorded) -> bool {
    let Some((_, file)) = &gap.content else { return true };
    let is_damaged = file.has_errors() || file.is_partly_unread();
    file.domains.iter().any(|domain| domain.name == *name || domain.host == *host)
        || (is_damaged && gap.since > recorded.seen_in)
        || file.unread.iter().any(|document| document.text().to_ascii_lowercase().contains(host.as_str()))
}
