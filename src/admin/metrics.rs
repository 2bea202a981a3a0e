//! The metrics that are read off the gateway's state, beside those that workers count.

use std::collections::HashSet;

use metrics::{describe_gauge, gauge};

use crate::controller::Gateway;
use crate::domain::{Phase, Report};
use crate::model::address::Host;
use crate::telemetry::label;
use crate::upstream::{Pool, State};

/// Beyond this many backends, those of which nothing has been learnt get no series.
const ALWAYS_LISTED: usize = 100;

pub fn render(gateway: &Gateway) -> String {
    gateway.stats.render(|| {
        describe_gauge!("snigate_connection_limit", "How many connections the limit on open files allows.");
        gauge!("snigate_connection_limit").set(gateway.dataplane.occupancy().1 as f64);
        record_endpoints(gateway);
        record_domains(&gateway.domains.reports());
    })
}

fn record_domains(domains: &[Report]) {
    describe_gauge!("snigate_domains", "Domains, by phase.");
    for phase in Phase::ALL.into_iter().filter(|_| !domains.is_empty()) {
        gauge!("snigate_domains", "phase" => format!("{phase:?}"))
            .set(domains.iter().filter(|domain| domain.status.phase == phase).count() as f64);
    }
    describe_gauge!(
        "snigate_certificate_expiry_timestamp_seconds",
        "When a Domain's stored certificate expires."
    );
    for (name, expiry) in
        domains.iter().filter_map(|domain| Some((&domain.metadata, domain.status.expires_at?)))
    {
        gauge!("snigate_certificate_expiry_timestamp_seconds", "namespace" => name.namespace().to_owned(), "domain" => name.name().to_owned())
            .set(expiry.as_second() as f64);
    }
}

fn record_endpoints(gateway: &Gateway) {
    describe_gauge!("snigate_endpoints", "Endpoints, by state.");
    let pools = gateway.upstreams.pools();
    for backend in pools.chunk_by(|a, b| a.spec.backend.id == b.spec.backend.id) {
        if pools.len() > ALWAYS_LISTED && !backend.iter().any(|pool| is_observed(pool)) {
            continue;
        }
        // One address can be in the pools of several ports.
        let (mut states, mut seen) = (Vec::new(), HashSet::new());
        for members in backend.iter().map(|pool| pool.members.load()) {
            states.extend(
                members
                    .list
                    .iter()
                    .filter(|member| seen.insert(member.endpoint.addr))
                    .map(|member| member.state()),
            );
        }
        for state in State::ALL {
            gauge!("snigate_endpoints", "deployment_config" => label(backend[0].spec.backend.id.label()), "state" => state.as_str())
                .increment(states.iter().filter(|found| **found == state).count() as f64);
        }
    }
}

fn is_observed(pool: &Pool) -> bool {
    let backend = &pool.spec.backend;
    backend.health_check.is_some()
        || pool.members.load().written.iter().any(|endpoint| matches!(endpoint.host, Host::Name(_)))
        || pool.members.load().list.iter().any(|member| member.endpoint.backend.counts().is_some())
}
