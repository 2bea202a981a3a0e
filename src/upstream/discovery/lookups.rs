//! Follows the names among the declared endpoints, and fills their pools as the answers change.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use tokio::sync::{Notify, watch};

use super::pools::{PoolKey, key};
use super::state::{Discovery, FollowedName, InheritedAnswer, NameKey};
use crate::model::{DnsSettings, Family, Locality, ObjectId};
use crate::sys::task::locked;
use crate::upstream::backend::Background;
use crate::upstream::dns::{self, DnsAnswer, NameUpdate, Resolver};
use crate::upstream::endpoint::Failure;
use crate::upstream::pool::Pool;

/// Filling a pool walks all its endpoints. So it gathers answers for this long for each of them first, which keeps
/// the cost of many names linear.
const GATHER_PER_ENDPOINT: Duration = Duration::from_micros(100);
/// What guards declared endpoints from dials by name is made anew from all of them. So it gathers fills in the same
/// way, unless there are few.
const GATHER_PER_GUARDED: Duration = Duration::from_micros(10);
const FEW_GUARDED: usize = 100;

/// Looks up the names that are now in use and no others, and fills the `stale` pools. `state` is what `shared` holds.
pub fn refresh(shared: &Arc<Mutex<Discovery>>, state: &mut Discovery, stale: &[Arc<Pool>]) {
    for name in state.names.values_mut() {
        name.users.clear();
    }
    let mut names_by_tenant = HashMap::<_, usize>::new();
    for ((backend, ..), pool) in &state.pools {
        let written = state.written.of(backend);
        for endpoint in written.iter().filter(|endpoint| endpoint.host.is_looked_up()) {
            let key = (endpoint.host.clone(), pool.spec.backend.dns.clone());
            let known = state.names.entry(key).or_insert_with_key(|key| {
                let start =
                    || Arc::new(Resolver::start(state.nameservers.clone(), &state.background.runtime));
                let resolver = state.resolver.get_or_insert_with(start).clone();
                let inherited = state.inherited.remove(&inherited_as(key));
                follow(shared, key.clone(), inherited, backend, resolver, state.background.clone())
            });
            known.users.push(pool.clone());
            *names_by_tenant.entry(backend.scope().values()).or_default() += 1;
        }
    }
    state.inherited = HashMap::new();
    state.names.retain(|_, name| !name.users.is_empty());
    state.resolver.take_if(|_| state.names.is_empty());
    // A name that several backends share waits in the shortest queue, so that none delays the others.
    for name in state.names.values() {
        let users = name.users.iter().map(|pool| &pool.spec.backend.id);
        let lightest = users.min_by_key(|&backend| {
            let of_tenant = names_by_tenant.get(&backend.scope().values()).copied();
            (of_tenant, state.written.of(backend).len(), backend)
        });
        if let Some(owner) = lightest.filter(|&owner| *owner != *name.owner.borrow()) {
            name.owner.send_replace(owner.clone());
        }
    }
    let mut locality = Locality::default();
    for pool in stale {
        state.fill(pool, &mut locality);
    }
    state.note_filled();
}

fn follow(
    shared: &Arc<Mutex<Discovery>>,
    key: NameKey,
    inherited: Option<InheritedAnswer>,
    backend: &ObjectId,
    resolver: Arc<Resolver>,
    background: Arc<Background>,
) -> FollowedName {
    let answer = inherited.map(|InheritedAnswer { addresses, full_name }| DnsAnswer {
        is_in_doubt: addresses.is_empty(),
        addresses,
        full_name,
    });
    let first = answer.clone().unwrap_or_default();
    let state = Arc::downgrade(shared);
    let (owner, current_owner) = watch::channel(backend.clone());
    let failure = Arc::new(Mutex::new(None));
    let last_failure = failure.clone();
    let doubts = Arc::new(Notify::new());
    let doubted = doubts.clone();
    let refresh = background.runtime.clone().spawn(async move {
        let report = |update| match update {
            NameUpdate::Answer(answer) => learn(&state, &key, answer),
            NameUpdate::Failed(cause) => *locked(&last_failure) = Some(Failure::now(cause)),
        };
        dns::follow(&resolver, &key, first, &background.lookups, current_owner, &doubted, report).await;
    });
    FollowedName { answer, failure, doubts, users: Vec::new(), owner, _refresh: refresh.into() }
}

fn learn(shared: &Weak<Mutex<Discovery>>, name: &NameKey, answer: DnsAnswer) {
    let Some(state) = shared.upgrade() else { return };
    let state = &mut *locked(&state);
    let Some(name) = state.names.get_mut(name) else { return };
    name.answer = Some(answer);
    for pool in &name.users {
        if state.gathering.insert(key(&pool.spec)) {
            let pause = GATHER_PER_ENDPOINT * pool.members.load().written.len() as u32;
            state.background.runtime.spawn(fill_after(pause, shared.clone(), key(&pool.spec)));
        }
    }
}

/// Fills the pool that is served by then. One that a reload has replaced keeps the endpoints that it had.
async fn fill_after(pause: Duration, shared: Weak<Mutex<Discovery>>, key: PoolKey) {
    tokio::time::sleep(pause).await;
    let Some(state) = shared.upgrade() else { return };
    let state = &mut *locked(&state);
    state.gathering.remove(&key);
    let Some(pool) = state.pools.get(&key).cloned() else { return };
    state.fill(&pool, &mut Locality::default());
    if state.guarded.len() < FEW_GUARDED {
        state.note_filled();
    } else if !std::mem::replace(&mut state.is_note_due, true) {
        let pause = GATHER_PER_GUARDED * state.guarded.len() as u32;
        state.background.runtime.spawn(note_after(pause, shared));
    }
}

async fn note_after(pause: Duration, shared: Weak<Mutex<Discovery>>) {
    tokio::time::sleep(pause).await;
    let Some(state) = shared.upgrade() else { return };
    let state = &mut *locked(&state);
    state.is_note_due = false;
    state.note_filled();
}

/// A name with settings of its own has a key of its own, since it may have other addresses.
pub fn inherited_as((host, DnsSettings { family, nameservers }): &NameKey) -> String {
    let family = family.map(|family| if family == Family::Ipv4 { "ipv4" } else { "ipv6" }.to_owned());
    let words =
        [host.to_string()].into_iter().chain(family).chain(nameservers.iter().map(ToString::to_string));
    Vec::from_iter(words).join(" ")
}
