//! The limits that a frontend keeps with a stick table: a client's open connections, and its rate.

use std::time::Duration;

use super::acl::{Acls, Term};
use super::syntax::{Line, calls, parse_time};
use crate::import::proxy::Limits;
use crate::import::report::Place;

/// A condition that holds when a client's count passes a bound.
pub struct Counter<'a> {
    /// The rule that has the table count a connection.
    pub tracker: &'a Line,
    /// All that make it up.
    pub lines: Vec<&'a Line>,
    /// The highest count that passes.
    most: u32,
    /// For a rate.
    period: Option<Duration>,
    /// Whether it can be read before the connection is tracked.
    is_by_source: bool,
}

impl<'a> Counter<'a> {
    /// `None` if the branch, of the rule at `place`, is anything more or else.
    pub fn read(branch: &[Term<'_>], acls: &Acls<'a>, place: Place) -> Option<Self> {
        let scope = acls.scope();
        let (words, acl) = match branch {
            [Term { is_negated: false, name: None, words }] => (*words, None),
            [Term { is_negated: false, name: Some(name), .. }] if let [line] = acls.lines(name, place) => {
                (line.after(2), Some(*line))
            }
            _ => return None,
        };
        let [fetch, operator, bound] = words else { return None };
        let [(fetch, arguments)] = &calls(fetch)[..] else { return None };
        let (counter, measure) = fetch.split_once('_')?;
        let action = match counter {
            "src" => "track-sc".to_owned(),
            "sc" => format!("track-sc{}", arguments.first()?),
            _ => format!("track-{counter}"),
        };
        let tracks = |line: &&Line| line.word(2).starts_with(&action) && line.word(3) == "src";
        let tracker = scope.section.all(&["tcp-request"]).find(tracks)?;
        let owner = match tracker.after(4) {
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
        let period = match measure {
            "conn_cur" => None,
            "conn_rate" | "sess_rate" => Some(parse_time(stored.1.first()?)?),
            _ => return None,
        };
        let lines = acl.into_iter().chain([tracker, table]).collect();
        Some(Self { tracker, lines, most, period, is_by_source: counter == "src" })
    }

    /// Adds it to `limits`, if it can be. `is_tracked` says whether the count has the connection that it judges.
    pub fn limit(&self, limits: &mut Limits, is_tracked: bool) -> Option<()> {
        (is_tracked || self.is_by_source).then_some(())?;
        let most = self.most.saturating_add((!is_tracked).into());
        match self.period {
            None => limits.per_client = Some(limits.per_client.map_or(most, |other| other.min(most))),
            Some(period) => (*limits.rate.get_or_insert((most, period)) == (most, period)).then_some(())?,
        }
        Some(())
    }
}
