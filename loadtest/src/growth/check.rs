//! How the time of `snigate check` grows with Domains that TlsRoutes own.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Bench;
use crate::contender::gateway;
use crate::contender::manifests::{manifest, tls_route};
use crate::contender::process::Process;
use crate::stats::Spread;

const SAMPLES: usize = 3;

pub fn few_against_many(bench: &Bench, few: usize, many: usize) -> Result<()> {
    println!("check, of Domains that each have a TlsRoute (median of {SAMPLES})");
    let base = seconds(bench, few)?;
    let ratio = seconds(bench, many)? / base;
    println!("  {:<23} {ratio:.1}, where {:.1} is linear", "ratio", many as f64 / few as f64);
    Ok(())
}

/// Prints and gives the median time for `count` Domains.
fn seconds(bench: &Bench, count: usize) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("domains.yaml");
    fs::write(&config, manifests(count))?;
    let mut command = Process::command(&bench.program, bench.core)?;
    // A Domain that its route doesn't serve is only a warning.
    command.args(["check", "--strict", "--config"]).arg(config);
    gateway::remove_variables(&mut command, &["SNIGATE_"]);

    let mut times = Vec::new();
    for _ in 0..SAMPLES {
        let started = Instant::now();
        let output = command.output()?;
        times.push(started.elapsed().as_secs_f64());
        ensure!(output.status.success(), "check failed: {:.2000}", String::from_utf8_lossy(&output.stderr));
    }
    let median = Spread::of(times).context("no sample")?.median;
    println!("  {:<23} {median:.2} s", format!("{count} Domains"));
    Ok(median)
}

fn manifests(count: usize) -> String {
    // Nothing is dialled.
    let mut text = manifest("DeploymentConfig", "backend", "endpoints: ['127.0.0.1:9441']");
    for number in 0..count {
        let name = format!("d{number}");
        let host = format!("d{number}.load.test");
        let domain = json!({
            "apiVersion": "networks.blanketops.dev/v1alpha1",
            "kind": "Domain",
            "metadata": {"name": name},
            "spec": {"contract": {"host": host, "routeRef": {"name": name}, "tlsStrategy": "custom"}},
        });
        text += &format!("{}---\n{domain}\n", tls_route(&name, &host, "backend"));
    }
    text
}
