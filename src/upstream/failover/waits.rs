//! What a connection waits for before it dials: a lookup, or a first check.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Failover;
use crate::model::Role;
use crate::sys::task::notified_until;
use crate::upstream::health::{Check, Verdict};
use crate::upstream::pool::{Member, Pool, Readiness};
use crate::upstream::selection::WeightedBackend;

/// Where checks choose among several endpoints, as between a primary and its replicas, a guess can do harm. So
/// clients wait for a check until it is this old, which is just over the default `timeout`.
const FIRST_CHECK_WAIT: Duration = Duration::from_millis(2250);
/// The same, where the check has nothing to choose from, or a healthy standby could serve.
const BRIEF_FIRST_CHECK_WAIT: Duration = Duration::from_millis(250);

impl Failover {
    /// The current pool if its lookup is under way. The client's name at another destination is waited for only if no
    /// endpoint is ready that would be tried as soon as the name's.
    pub(super) fn awaited_lookup(&self) -> Option<&Arc<Pool>> {
        let has_ready = |role| {
            let is_ready = |it: &Member| it.readiness() == Some(Readiness::Ready) && self.is_left(it);
            self.backends.iter().any(|to| to.role == role && to.pool.members.load().list.iter().any(is_ready))
        };
        let is_next = |to: &&WeightedBackend| {
            to.pool.is_by_name()
                && to.pool.awaits_lookup()
                && !has_ready(Role::Primary)
                && !has_ready(to.role)
        };
        let may_move = self.named.is_some() && self.hello_retries == 0;
        let other = || Some(&may_move.then_some(&self.backends)?.iter().find(is_next)?.pool);
        Some(self.pool()).filter(|pool| pool.awaits_lookup()).or_else(other)
    }

    /// Starts a wait if no primary is ready and a first check may soon give a better endpoint. Gives its end.
    pub(super) fn await_first_checks(&mut self, now: Instant, limit: Instant) -> Option<Instant> {
        let checked = || {
            let in_use = self.backends.iter().filter(|backend| backend.role != Role::Drained);
            in_use.filter(|backend| backend.pool.spec.backend.health_check.is_some())
        };
        let is = |readiness, pool: &Pool, member: &Member| {
            member.readiness() == Some(readiness)
                && pool.may_dial(member, self.client)
                && self.is_left(member)
        };
        let has_ready = |role| {
            let mut pools =
                self.backends.iter().filter(|backend| backend.role == role).map(|backend| &backend.pool);
            pools.any(|pool| pool.members.load().list.iter().any(|member| is(Readiness::Ready, pool, member)))
        };
        let background = &checked().next()?.pool.state.background;
        if self.hello_retries > 0 || has_ready(Role::Primary) {
            return None;
        }
        let has_standby = has_ready(Role::Standby);
        let mut awaited: Vec<Arc<Check>> = Vec::new();
        for WeightedBackend { pool, .. } in
            checked().filter(|backend| !has_standby || backend.role == Role::Primary)
        {
            let members = pool.members.load();
            let unchecked = members.list.iter().filter(|member| is(Readiness::Unchecked, pool, member));
            awaited.extend(unchecked.filter_map(|member| member.check.clone()));
        }
        let all = checked().map(|backend| backend.pool.members.load());
        let has_choice = all.map(|members| members.list.len() + members.unresolved.len()).sum::<usize>() > 1;
        let wait = if has_choice && !has_standby { FIRST_CHECK_WAIT } else { BRIEF_FIRST_CHECK_WAIT };
        let until = limit.min(awaited.iter().map(|check| check.started).max()? + wait);
        if now >= until {
            return None;
        }
        let background = background.clone();
        let has_news = move || awaited.iter().any(|check| check.verdict() != Verdict::Unchecked);
        self.wait = Some(Box::pin(async move { notified_until(&background.first_verdicts, has_news).await }));
        Some(until)
    }
}
