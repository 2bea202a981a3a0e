//! The limits that a frontend keeps with a stick table: a client's open connections, and its rate.

use super::acl::{Acls, Term};
use super::sections::Section;
use super::syntax::{calls, parse_time};
use crate::import::proxy::Limits;

/// If a branch of a rule that rejects is just such a limit, adds it to `limits` and says so.
pub fn take_limit(branch: &[Term<'_>], acls: &Acls<'_>, limits: &mut Limits) -> bool {
    let words = match branch {
        [Term { is_negated: false, name: None, words }] => words,
        [Term { is_negated: false, name: Some(name), .. }] if let [line] = acls.lines(name) => line.after(2),
        _ => return false,
    };
    let taken = read_limit(words, acls, limits).is_some();
    let lines = branch[0].name.filter(|_| taken).map_or(&[][..], |name| acls.lines(name));
    lines.iter().for_each(|line| acls.scope().config.source.report.carry(line.place));
    taken
}

fn read_limit(words: &[String], acls: &Acls<'_>, limits: &mut Limits) -> Option<()> {
    let scope = acls.scope();
    let [fetch, operator, bound] = words else { return None };
    let [(fetch, arguments)] = &calls(fetch)[..] else { return None };
    let (counter, measure) = fetch.split_once('_')?;
    let action = match counter {
        "src" => "track-sc".to_owned(),
        "sc" => format!("track-sc{}", arguments.first()?),
        _ => format!("track-{counter}"),
    };
    // The table counts only the connections that a rule has it track.
    let tracker = scope
        .section
        .all(&["tcp-request"])
        .find(|line| line.word(2).starts_with(&action) && line.word(3) == "src")?;
    let owner: &Section<'_> = match tracker.after(4) {
        [] => scope.section,
        [keyword, name] if keyword == "table" => {
            scope.config.section("backend", name).or(scope.config.section("frontend", name))?
        }
        _ => return None,
    };
    let table = owner.last(&["stick-table"])?;
    let bound: u32 = bound.parse().ok()?;
    let most = match operator.as_str() {
        "gt" => bound,
        "ge" => bound.checked_sub(1)?,
        _ => return None,
    };
    let stored = table.words.iter().flat_map(|word| calls(word)).find(|(name, _)| name == measure)?;
    match measure {
        "conn_cur" => limits.per_client = Some(limits.per_client.map_or(most, |other| other.min(most))),
        "conn_rate" | "sess_rate" => {
            let rate = (most, parse_time(stored.1.first()?)?);
            (*limits.rate.get_or_insert(rate) == rate).then_some(())?;
        }
        _ => return None,
    }
    [tracker, table].iter().for_each(|line| scope.config.source.report.carry(line.place));
    Some(())
}
