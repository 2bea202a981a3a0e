//! Which rows of its lists a request for `/status` wants.

use crate::admin::query::{BadRequest, Query};
use crate::model::hostname::{Hostname, NamePattern};
use crate::telemetry::Record;

/// A search without text finds everything.
pub struct Search {
    text: String,
    /// The text, if it is a host name with a dot.
    host: Option<Hostname>,
}

impl Search {
    pub fn new(text: &str) -> Self {
        let host = Hostname::parse(text).ok().filter(|host| host.parents().next().is_some());
        Self { text: text.to_lowercase(), host }
    }

    pub fn is_in(&self, name: &str) -> bool {
        self.text.is_empty() || name.to_lowercase().contains(&self.text)
    }

    /// Whether the text is this name, or its last part.
    pub fn is(&self, name: &str) -> bool {
        !self.text.is_empty()
            && name
                .to_lowercase()
                .strip_suffix(&self.text)
                .is_some_and(|scope| scope.is_empty() || scope.ends_with('/'))
    }

    pub fn is_served_by(&self, pattern: &NamePattern) -> bool {
        self.host.is_some() && pattern.matches(self.host.as_ref())
    }

    pub fn finds_name(&self, pattern: &NamePattern) -> bool {
        self.text.is_empty() || self.is_served_by(pattern) || self.is_in(&pattern.to_string())
    }

    pub fn finds_connection(&self, record: &Record) -> bool {
        let names = [
            record.sni.as_ref().map(Hostname::as_str),
            record.route.as_deref(),
            record.deployment_config.as_deref(),
            Some(&record.ingress),
        ];
        let addresses = [Some(record.client), record.endpoint];
        names.into_iter().flatten().any(|name| self.is_in(name))
            || addresses.into_iter().flatten().any(|address| self.is_in(&address.to_string()))
            || (self.host.is_some() && record.sni == self.host)
    }
}

/// One page of a list. Without a limit the list keeps its own order.
#[derive(Clone, Copy)]
pub struct Window {
    pub limit: Option<usize>,
    offset: usize,
}

impl Window {
    pub fn of(query: &Query, offset: &'static str) -> Result<Self, BadRequest> {
        Ok(Self { limit: query.number("limit")?, offset: query.number(offset)?.unwrap_or(0) })
    }

    /// Leaves the page in `rows`, and gives how many rows there were.
    pub fn apply<T, K: Ord>(self, rows: &mut Vec<T>, rank: impl FnMut(&T) -> K) -> usize {
        let count = rows.len();
        if self.limit.is_some() {
            rows.sort_by_cached_key(rank);
        }
        rows.drain(..self.offset.min(rows.len()));
        rows.truncate(self.limit.unwrap_or(usize::MAX));
        count
    }
}
