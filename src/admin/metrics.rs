//! The metrics that are read off the gateway's state, beside those that workers count.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use metrics::{counter, describe_counter, describe_gauge, gauge};

use crate::controller::Gateway;
use crate::domain::{DomainReport, Phase};
use crate::model::{Host, ListenProtocol};
use crate::telemetry::{Dropped, OffloadResult, QuicOffloadResult, label};
use crate::upstream::{Endpoint, EndpointState, Pool};

/// Beyond this many backends, only those with a check, a DNS name or traffic get a series.
const ALWAYS_LISTED: usize = 100;
/// Beyond this many endpoints, only those with connections get a series.
const LISTED_WHILE_IDLE: usize = 1000;

pub fn render(gateway: &Gateway) -> String {
    gateway.dataplane.count_offloaded();
    gateway.stats.render(|| {
        record_offload(gateway);
        record_quic(gateway);
        record_cluster(gateway);
        let (_, limit) = gateway.dataplane.occupancy();
        set("snigate_connection_limit", "How many connections the limit on open files allows.", limit as f64);
        record_endpoints(gateway);
        record_endpoint_connections(gateway);
        record_domains(&gateway.domains.reports());
    })
}

/// Describes a gauge that has no labels, and sets it.
fn set(name: &'static str, help: &'static str, value: f64) {
    describe_gauge!(name, help);
    gauge!(name).set(value);
}

fn record_offload(gateway: &Gateway) {
    let Some((used, limit)) = gateway.dataplane.offload().map(|offload| offload.occupancy()) else { return };
    let name = "snigate_offload_total";
    describe_counter!(name, "Connections that the kernel took over, and why it didn't take others.");
    for (result, count) in OffloadResult::ALL.into_iter().zip(&gateway.stats.offload) {
        counter!(name, "result" => result.as_str()).increment(count.load(Relaxed));
    }
    set("snigate_offload_flows", "Places in use in the kernel's table of flows.", used as f64);
    set("snigate_offload_flow_limit", "Places in the kernel's table of flows.", limit as f64);
}

fn record_quic(gateway: &Gateway) {
    let table = gateway.dataplane.table();
    if !table.ingresses.iter().any(|ingress| ingress.settings.takes(ListenProtocol::Quic)) {
        return;
    }
    let name = "snigate_quic_dropped_datagrams_total";
    describe_counter!(name, "QUIC datagrams that went no further, by reason.");
    for (reason, count) in Dropped::ALL.into_iter().zip(&gateway.stats.quic.dropped) {
        counter!(name, "reason" => reason.as_str()).increment(count.load(Relaxed));
    }
    describe_counter!("snigate_quic_rebindings_total", "QUIC sessions that went on from another address.");
    counter!("snigate_quic_rebindings_total").increment(gateway.stats.quic.rebindings.load(Relaxed));
    let Some(offload) = gateway.dataplane.offload() else { return };
    let name = "snigate_quic_offload_total";
    describe_counter!(name, "QUIC sessions that the kernel forwarded, and why it didn't forward others.");
    for (result, count) in QuicOffloadResult::ALL.into_iter().zip(&gateway.stats.quic.offload) {
        counter!(name, "result" => result.as_str()).increment(count.load(Relaxed));
    }
    let help = "Places in use in the kernel's table of QUIC flows.";
    set("snigate_quic_offload_flows", help, offload.quic.in_use() as f64);
}

fn record_cluster(gateway: &Gateway) {
    let Some(view) = gateway.cluster.get().map(|cluster| cluster.view()) else { return };
    let help = "Since the view of the cluster was last known to be current.";
    set("snigate_cluster_view_age_seconds", help, view.age_seconds as f64);
    set("snigate_leader", "Whether this replica has the Lease.", view.is_leader.into());
}

fn record_domains(domains: &[DomainReport]) {
    describe_gauge!("snigate_domains", "Domains, by phase.");
    for phase in Phase::ALL.into_iter().filter(|_| !domains.is_empty()) {
        gauge!("snigate_domains", "phase" => format!("{phase:?}"))
            .set(domains.iter().filter(|domain| domain.status.phase == phase).count() as f64);
    }
    let name = "snigate_certificate_expiry_timestamp_seconds";
    describe_gauge!(name, "When a Domain's stored certificate expires.");
    for DomainReport { metadata, status, .. } in domains {
        let Some(expiry) = status.expires_at else { continue };
        gauge!(name, "namespace" => metadata.namespace().to_owned(), "domain" => metadata.name().to_owned())
            .set(expiry.as_second() as f64);
    }
}

fn record_endpoints(gateway: &Gateway) {
    describe_gauge!("snigate_endpoints", "Endpoints, by state.");
    describe_gauge!(
        "snigate_untried_endpoints",
        "Healthy endpoints that have no check and were never dialled."
    );
    let pools = gateway.upstreams.pools();
    for backend in pools.chunk_by(|a, b| a.spec.backend.id == b.spec.backend.id) {
        if pools.len() > ALWAYS_LISTED && !backend.iter().any(|pool| is_observed(pool)) {
            continue;
        }
        // One address can be in the pools of several ports.
        let mut states = Vec::new();
        let mut seen = HashSet::new();
        for members in backend.iter().map(|pool| pool.members.load()) {
            let unseen = members.list.iter().filter(|member| seen.insert(member.endpoint.addr.clone()));
            states.extend(unseen.map(|member| (member.state(), member.is_untried())));
        }
        let name = label(&backend[0].spec.backend.label);
        gauge!("snigate_untried_endpoints", "deployment_config" => name.clone())
            .increment(states.iter().filter(|(_, is_untried)| *is_untried).count() as f64);
        for state in EndpointState::ALL {
            gauge!("snigate_endpoints", "deployment_config" => name.clone(), "state" => state.as_str())
                .increment(states.iter().filter(|(found, _)| *found == state).count() as f64);
        }
    }
}

fn record_endpoint_connections(gateway: &Gateway) {
    describe_gauge!("snigate_endpoint_active_connections", "Connections now open, by endpoint.");
    // Clients choose the addresses that names lead to, so those share one series.
    let address = |endpoint: &Endpoint| {
        if endpoint.is_by_name { "by name".to_owned() } else { endpoint.addr.to_string() }
    };
    let series = |endpoint: &Endpoint| gauge!("snigate_endpoint_active_connections", "deployment_config" => label(&endpoint.backend.name), "endpoint" => address(endpoint));
    let pools = gateway.upstreams.pools();
    if pools.iter().map(|pool| pool.members.load().list.len()).sum::<usize>() <= LISTED_WHILE_IDLE {
        for members in pools.iter().map(|pool| pool.members.load()) {
            members.list.iter().for_each(|member| series(&member.endpoint).set(0));
        }
    }
    for endpoint in gateway.upstreams.endpoints_in_use() {
        series(&endpoint).increment(endpoint.connections());
    }
}

fn is_observed(pool: &Pool) -> bool {
    let backend = &pool.spec.backend;
    backend.health_check.is_some()
        || pool.members.load().written.iter().any(|endpoint| matches!(endpoint.host, Host::Name(_)))
        || pool.members.load().list.iter().any(|member| member.endpoint.backend.counts().is_some())
}
