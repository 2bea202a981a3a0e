//! Not knowing is not "none": a Domain on record stays in force while a skipped file may be where it is.

use std::collections::{HashMap, HashSet};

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
    let mut present: HashSet<_> = domains.iter().map(|declared| declared.domain.name.clone()).collect();
    let mut last_seen = HashMap::new();
    for (name, host, recorded @ &Recorded { granted, enforced, seen_in }) in record.iter() {
        if present.contains(name) {
            continue;
        }
        let Some((path, _)) = gaps.iter().find(|(_, gap)| may_declare(gap, name, host, recorded)) else {
            continue;
        };
        let reason = Reason::new(
            format!("it is on record, and may be in {}, which is skipped", Shown(&path.to_string_lossy())),
            "fix or remove that file",
        );
        let domain = Domain::placeholder(name.clone(), host.clone(), enforced);
        domains.push(DeclaredDomain {
            domain,
            owner: Owner::Absent(reason),
            created: None,
            on_record: granted,
        });
        present.insert(name.clone());
        last_seen.insert(name.clone(), seen_in);
    }
    Ok(last_seen)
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
