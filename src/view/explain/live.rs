//! Adds what a running gateway knows to an explanation.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::{ExplainedEndpoint, Explanation, HelloQuery};
use crate::model::Endpoints;
use crate::route::Table;
use crate::upstream::{Allowlist, Caller, DialError, NamedDestinations, Pool};
use crate::view::endpoints::EndpointView;
use crate::view::outlook::Outlook;

/// How long the lookups of backends by name are waited for, in all.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

impl Explanation {
    /// With what the gateway knows of the endpoints now. It looks up the name that a backend by name would dial, so it
    /// has to be called beside a runtime, where it may block.
    pub fn live(table: &Table, endpoints: &Endpoints, query: &HelloQuery) -> Self {
        let index = &table.indexes[query.ingress];
        let mut explanation = Self::new(&table.routing, endpoints, index, query);
        let by_name = || table.route(query.ingress, &query.hello, explanation.client).ok();
        let Some(routed) = index.forward.map(|choice| table.routed(choice)).or_else(by_name) else {
            return explanation;
        };

        // Without a client, the verdicts are those for somebody whom no guard lists.
        let ip = explanation.client.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let caller = Caller { ip, asked: routed.asked(query.hello.name.as_ref()), http: None };
        let allowlist = routed.allowlist.as_deref();
        let named =
            NamedDestinations::new(&routed.action.target, &caller, allowlist.is_some(), Instant::now());
        if let Some(named) = &named {
            Handle::current()
                .block_on(async { drop(tokio::time::timeout(LOOKUP_TIMEOUT, named.looked_up()).await) });
        }
        let backends = named.as_ref().map_or(routed.action.target.backends(), |named| &named.backends);
        let outlook = Outlook::new(backends, allowlist);
        for ((destination, compiled), share) in
            explanation.destinations.iter_mut().zip(backends).zip(&outlook.shares)
        {
            destination.states = Some(states(&compiled.pool, allowlist, named.as_ref()));
            destination.share_now = Some(*share);
        }
        let mut states = explanation.destinations.iter().flat_map(|to| to.states.iter().flatten());
        let has_endpoint = states.any(|endpoint| endpoint.admitted && endpoint.view.is_in_service());
        match (named.and_then(|named| named.denial()).filter(|_| !has_endpoint), outlook.obstacle) {
            (Some(denial), _) => explanation.refuse(denial.reason()),
            (_, Some(error @ DialError::NotEnforcing)) => explanation.deny_host(error.reason()),
            (_, Some(DialError::Unreachable)) => explanation.obstacle = Some("no endpoint is healthy".into()),
            (_, other) => explanation.obstacle = other.map(|error| error.to_string()),
        }
        explanation
    }
}

fn states(
    pool: &Pool,
    allowlist: Option<&Allowlist>,
    named: Option<&NamedDestinations>,
) -> Vec<ExplainedEndpoint> {
    let members = pool.members.load();
    if members.refusal.is_some() && members.barred.is_empty() {
        return Vec::new();
    }
    let explain = |(at, (mut view, admitted)): (usize, (EndpointView, bool))| {
        if view.last_error.is_some() {
            view = EndpointView { error: view.last_error.clone(), error_at: view.last_error_at, ..view };
        }
        if let Some(why) = named.zip(members.list.get(at)).and_then(|(named, member)| named.guard_of(member))
        {
            view = view.denied(why.reason());
        }
        ExplainedEndpoint { view, admitted }
    };
    EndpointView::of_pool(pool, allowlist).into_iter().enumerate().map(explain).collect()
}
