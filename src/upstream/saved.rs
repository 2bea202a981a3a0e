//! What is known of the endpoints' health, as it passes to the next process in an upgrade.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::discovery::Upstreams;
use super::endpoint::{Endpoint, Failure, FailureHistory, Rest, Unanswered};
use super::health::Verdict;
use super::pool::{Member, Pool};
use super::recheck;
use crate::model::{Address, Hostname};
use crate::protocol::{AlpnList, Hello};
use crate::sys::task::locked;

/// The health of the endpoints that have had a check's result, or have been dialled.
#[derive(Serialize, Deserialize)]
pub struct SavedHealth(Vec<SavedEndpoint>);

#[derive(Serialize, Deserialize)]
struct SavedEndpoint {
    backend: Arc<str>,
    addr: Address,
    failures: Option<SavedFailures>,
    check: Option<SavedCheck>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_answered: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    failing: Option<SavedUnanswered>,
}

#[derive(Serialize, Deserialize)]
struct SavedUnanswered {
    failure: SavedFailure,
    hello: SavedHello,
}

#[derive(Serialize, Deserialize)]
struct SavedCheck {
    is_healthy: bool,
    last_error: Option<SavedFailure>,
}

#[derive(Serialize, Deserialize)]
struct SavedFailures {
    rest: Option<SavedRest>,
    suspect: Option<SavedHello>,
    past_failure: Option<SavedFailure>,
}

#[derive(Serialize, Deserialize)]
struct SavedRest {
    failure: SavedFailure,
    needs_answer: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedHello {
    name: Option<Hostname>,
    alpn: AlpnList,
}

#[derive(Serialize, Deserialize)]
struct SavedFailure {
    error: String,
    at: Timestamp,
}

impl SavedFailure {
    fn of(Failure { error, at }: Failure) -> Self {
        Self { error, at }
    }

    fn restore(self) -> Failure {
        Failure { error: self.error, at: self.at }
    }
}

impl SavedUnanswered {
    fn of(Unanswered { failure, hello }: &Unanswered) -> Self {
        let hello = SavedHello { name: hello.name.clone(), alpn: hello.alpn.clone() };
        Self { failure: SavedFailure::of(failure.clone()), hello }
    }

    fn restore(self) -> Unanswered {
        let SavedHello { name, alpn } = self.hello;
        Unanswered { failure: self.failure.restore(), hello: Hello { name, alpn } }
    }
}

impl SavedFailures {
    /// `None` if the endpoint has never rested.
    fn of(endpoint: &Endpoint) -> Option<Self> {
        let FailureHistory { rest, suspect, past_failure, .. } = &*locked(&endpoint.history);
        (rest.is_some() || past_failure.is_some()).then(|| Self {
            rest: rest.as_ref().map(|rest| SavedRest {
                failure: SavedFailure::of(rest.failure.clone()),
                needs_answer: rest.needs_answer,
            }),
            suspect: suspect.clone().map(|hello| SavedHello { name: hello.name, alpn: hello.alpn }),
            past_failure: past_failure.as_deref().cloned().map(SavedFailure::of),
        })
    }

    /// Gives the hello that the endpoint is suspected of not answering.
    fn restore(self, endpoint: &Endpoint) -> Option<Hello> {
        let rest = |SavedRest { failure, needs_answer }| Rest { failure: failure.restore(), needs_answer };
        endpoint.change(|history| {
            history.rest = self.rest.map(rest).map(Box::new);
            history.past_failure = self.past_failure.map(|failure| failure.restore().into());
        });
        self.suspect.map(|SavedHello { name, alpn }| Hello { name, alpn })
    }
}

/// Finds the endpoints of connections that another process has made.
pub struct EndpointsByLabel<'a> {
    upstreams: &'a Upstreams,
    pools: HashMap<Arc<str>, Arc<Pool>>,
}

impl SavedHealth {
    /// Leaves the endpoints that failed their checks to this process's own first results.
    pub fn forget_failed_checks(&mut self) {
        for endpoint in &mut self.0 {
            endpoint.check.take_if(|check| !check.is_healthy);
        }
    }
}

impl Upstreams {
    pub fn save(&self) -> SavedHealth {
        let mut saved = Vec::new();
        self.for_each_member(|Member { endpoint, check, .. }| {
            let failures = SavedFailures::of(endpoint);
            let decided = check.as_ref().filter(|check| check.verdict() != Verdict::Unchecked);
            let check = decided.map(|check| SavedCheck {
                is_healthy: check.verdict() == Verdict::Healthy,
                last_error: check.last_error().map(SavedFailure::of),
            });
            if failures.is_some() || check.is_some() || endpoint.was_dialled.load(Relaxed) {
                saved.push(SavedEndpoint {
                    backend: endpoint.backend.name.clone(),
                    addr: endpoint.addr.clone(),
                    failures,
                    check,
                    has_answered: endpoint.has_answered.load(Relaxed),
                    failing: locked(&endpoint.history).failing.as_deref().map(SavedUnanswered::of),
                });
            }
        });
        SavedHealth(saved)
    }

    pub fn restore(&self, SavedHealth(saved): SavedHealth) {
        let mut saved: HashMap<_, _> =
            saved.into_iter().map(|saved| ((saved.backend.clone(), saved.addr.clone()), saved)).collect();
        self.for_each_member(|Member { endpoint, check, .. }| {
            let Some(saved) = saved.remove(&(endpoint.backend.name.clone(), endpoint.addr.clone())) else {
                return;
            };
            if let Some((check, saved)) = check.as_ref().zip(saved.check) {
                check.restore(saved.is_healthy, saved.last_error.map(SavedFailure::restore));
            }
            endpoint.was_dialled.store(true, Relaxed);
            endpoint.has_answered.fetch_or(saved.has_answered, Relaxed);
            if let Some(failing) = saved.failing {
                recheck::watch(endpoint, failing.restore());
            }
            let suspect = saved.failures.and_then(|failures| failures.restore(endpoint));
            if endpoint.is_resting() {
                recheck::start(endpoint, suspect.as_ref());
            }
        });
    }

    pub fn by_label(&self) -> EndpointsByLabel<'_> {
        let pools = self.pools().into_iter().map(|pool| (pool.spec.backend.label.clone(), pool));
        EndpointsByLabel { upstreams: self, pools: pools.collect() }
    }

    fn for_each_member(&self, mut each: impl FnMut(&Member)) {
        for pool in self.pools() {
            pool.members.load().list.iter().for_each(&mut each);
        }
    }
}

impl EndpointsByLabel<'_> {
    /// An endpoint that is no longer served is made, and shows as removed.
    pub fn get(&self, backend: &str, addr: &Address) -> Arc<Endpoint> {
        self.upstreams.endpoint_in(self.pools.get(backend).map(Arc::as_ref), backend, addr)
    }
}
