//! How connections ended, by the access log and by the counters.

use std::collections::BTreeMap;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::lineage::Lineage;
use super::{STALL, wait_for};

pub type Outcomes = BTreeMap<String, u64>;

/// The entries in an answer of `/connections`.
pub fn listed_connections(answer: &str) -> Result<Vec<serde_json::Value>> {
    let list: serde_json::Value = serde_json::from_str(answer)?;
    list["connections"].as_array().cloned().context("no list of connections")
}

/// QUIC sessions outlast their clients by the idle timeout. An offloaded connection's close must not be left for keepalive to find.
pub fn wait_for_none_open(gateway: &Lineage) -> Result<()> {
    let since = Instant::now();
    wait_for("the offloaded connections to end", || {
        let open = listed_connections(&gateway.get("/connections")?)?;
        Ok(open.iter().all(|connection| connection["offloaded"] == false || connection["protocol"] == "quic"))
    })?;
    ensure!(since.elapsed() < STALL, "an offloaded connection's end was noticed late");
    wait_for("the sessions to end", || Ok(!gateway.get("/connections")?.contains("\"quic\"")))
}

pub fn logged(gateway: &Lineage, has_protocol: fn(&str) -> bool) -> Result<Outcomes> {
    #[derive(serde::Deserialize)]
    struct Line {
        outcome: String,
        protocol: String,
    }
    let mut outcomes = Outcomes::new();
    // The last line may be half written.
    for line in
        fs::read_to_string(gateway.access_log())?.split_inclusive('\n').filter(|line| line.ends_with('\n'))
    {
        let line: Line = serde_json::from_str(line).with_context(|| format!("a bad log line: {line}"))?;
        if has_protocol(&line.protocol) {
            *outcomes.entry(line.outcome).or_default() += 1;
        }
    }
    Ok(outcomes)
}

/// How many of the QUIC sessions in the access log the kernel has forwarded.
pub fn offloaded_by_quic(gateway: &Lineage) -> Result<u64> {
    let log = fs::read_to_string(gateway.access_log())?;
    let lines = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    Ok(lines.filter(|line| line["protocol"] == "quic" && line["offloaded"] == true).count() as u64)
}

/// Expects the counters and the log to agree, once the log has caught up.
pub fn reconcile(gateway: &Lineage) -> Result<()> {
    let mut seen = Default::default();
    wait_for("the counters to match the access log", || {
        seen = (counted(&gateway.get("/metrics")?)?, logged(gateway, |_| true)?);
        Ok(seen.0 == seen.1)
    })
    .with_context(|| format!("counted {:?}, logged {:?}", seen.0, seen.1))
}

fn counted(metrics: &str) -> Result<Outcomes> {
    let mut outcomes = Outcomes::new();
    for line in metrics.lines().filter(|line| line.starts_with("snigate_connections_total{")) {
        let parse = || {
            let outcome = line.split_once("outcome=\"")?.1.split_once('"')?.0;
            Some((outcome, line.rsplit_once(' ')?.1.parse::<u64>().ok()?))
        };
        let (outcome, count) = parse().with_context(|| format!("a bad metric: {line}"))?;
        *outcomes.entry(outcome.to_owned()).or_default() += count;
    }
    outcomes.retain(|_, count| *count > 0);
    Ok(outcomes)
}
