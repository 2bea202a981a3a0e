//! Reloads and scrapes of large tables.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::{Bench, MIB, Running, while_pinging};
use crate::contender::gateway;
use crate::host::usage::Family;
use crate::stats::Spread;
use crate::workload::{hold, visit_every_route};

const SAMPLES: usize = 5;
const PATIENCE: Duration = Duration::from_secs(30);

/// How long one changed route takes to go live, what the table weighs, and what a scrape costs.
pub fn one_change(bench: &Bench, routes: usize) -> Result<()> {
    let Running { mut contender, family, admin } = bench.start(routes, 1)?;
    let editor = Editor::new(&contender.config()?, admin)?;
    let scrape = || gateway::get(admin, "/metrics")?.context("no metrics");
    let series = |metrics: &str| metrics.lines().filter(|line| line.starts_with("snigate_")).count();
    let unused = series(&scrape()?);

    let mut load = contender.load()?;
    hold(&mut load, 1)?;
    let changes = || (0..SAMPLES).map(|edit| editor.change(edit)).collect::<Result<Vec<_>>>();
    let (times, slowest) = while_pinging(&mut load, changes)?;
    load.close()?;
    drop(load);
    let live = Spread::of(times.iter().map(|time| time.as_secs_f64() * 1e3)).context("no sample")?.median;
    println!("{routes} routes in one file");
    println!(
        "  a change is live after  {live:.0} ms (median of {SAMPLES}); slowest ping meanwhile {slowest:.1?}"
    );
    println!("  resident                {:.1} MiB", settled(&family)? as f64 / MIB);
    println!("  series before traffic   {unused}");

    visit_every_route(&mut contender)?;
    let mut load = contender.load()?;
    hold(&mut load, 1)?;
    let started = Instant::now();
    let ((metrics, took), slowest) = while_pinging(&mut load, || Ok((scrape()?, started.elapsed())))?;
    let series = series(&metrics);
    println!("  scrape, all routes used {series} series in {took:.0?}; slowest ping meanwhile {slowest:.1?}");
    load.close()
}

/// Whether connections keep old tables alive.
pub fn many_reloads(bench: &Bench, routes: usize, reloads: usize) -> Result<()> {
    let Running { mut contender, family, admin } = bench.start(routes, 1)?;
    let editor = Editor::new(&contender.config()?, admin)?;
    let mut load = contender.load()?;
    let mut resident_after = |edits: std::ops::Range<usize>| {
        for edit in edits {
            hold(&mut load, 1)?;
            editor.change(edit)?;
        }
        settled(&family)
    };
    // The allocator takes a few rounds to reach its working size.
    let before = resident_after(0..SAMPLES)? as f64;
    let after = resident_after(SAMPLES..SAMPLES + reloads)? as f64;
    println!("{reloads} reloads of {routes} routes, each leaving a connection open");
    println!("  resident                {:.1} MiB before, {:.1} MiB after", before / MIB, after / MIB);
    load.close()
}

/// The resident size once the last reload has freed its predecessor.
fn settled(family: &Family) -> Result<u64> {
    thread::sleep(Duration::from_millis(500));
    Ok(family.footprint()?.resident_bytes)
}

/// Changes the name of one route among the others.
struct Editor {
    file: std::path::PathBuf,
    others: String,
    admin: SocketAddr,
}

impl Editor {
    fn new(config: &Path, admin: SocketAddr) -> Result<Self> {
        let file = config.join("routes.yaml");
        Ok(Self { others: fs::read_to_string(&file)?, file, admin })
    }

    /// Gives the time from the save to the reload's being counted.
    fn change(&self, edit: usize) -> Result<Duration> {
        let route = format!(
            "---\napiVersion: lowops.manifests.v1\nkind: TlsRoute\nmetadata: {{name: edited}}\n\
             spec: {{rules: [{{matches: [{{sniHost: edit{edit}.test}}], action: {{destinations: [{{deploymentConfig: backend}}]}}}}]}}\n"
        );
        let draft = self.file.with_file_name(".draft");
        fs::write(&draft, self.others.clone() + &route)?;
        let counted = format!("snigate_config_reloads_total{{result=\"ok\"}} {}\n", edit + 1);
        let saved = Instant::now();
        fs::rename(draft, &self.file)?;
        while !gateway::get(self.admin, "/metrics")?.is_some_and(|metrics| metrics.contains(&counted)) {
            ensure!(saved.elapsed() < PATIENCE, "the change never went live");
            // Polling costs the gateway's one core some time, so it slows as the wait grows.
            thread::sleep(Duration::from_millis(10).max(saved.elapsed() / 20));
        }
        Ok(saved.elapsed())
    }
}
