//! Reloads and scrapes of large tables.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::{Bench, MIB, Running, while_pinging};
use crate::contender::manifests::{manifest, tls_route};
use crate::contender::{Contender, gateway, process};
use crate::host::usage::Family;
use crate::stats::Spread;
use crate::wire::hello::{self, Request};
use crate::workload::{hold, visit_every_route};

const SAMPLES: usize = 5;
const PATIENCE: Duration = Duration::from_secs(30);

/// How long one changed route takes to go live, what the table weighs, and what a scrape costs.
pub fn one_change(bench: &Bench, routes: usize) -> Result<()> {
    let Running { mut contender, family, admin } = bench.start(routes, 1)?;
    let editor = Editor::new(&contender)?;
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
    let Running { mut contender, family, .. } = bench.start(routes, 1)?;
    let editor = Editor::new(&contender)?;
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
    gateway: SocketAddr,
}

impl Editor {
    fn new(contender: &Contender) -> Result<Self> {
        let file = contender.config()?.join("routes.yaml");
        let [nowhere] = process::free_addresses()?;
        let dead_end = manifest("DeploymentConfig", "nowhere", &format!("endpoints: ['{nowhere}']"));
        Ok(Self { others: fs::read_to_string(&file)? + &dead_end, file, gateway: contender.target.address })
    }

    /// An unknown name gets an alert, and one that leads nowhere a plain close.
    fn is_routed(&self, name: &str) -> Result<bool> {
        let mut bytes = Vec::new();
        hello::write(&mut bytes, name, Request { seed: 0, download: false });
        let mut stream = TcpStream::connect(self.gateway)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(&bytes)?;
        Ok(stream.read(&mut [0; 16])? == 0)
    }

    /// Gives the time from the save until a connection takes the changed route.
    fn change(&self, edit: usize) -> Result<Duration> {
        let host = format!("edit{edit}.test");
        let route = tls_route("edited", &host, "nowhere");
        let draft = self.file.with_file_name(".draft");
        fs::write(&draft, self.others.clone() + &route)?;

        let saved = Instant::now();
        fs::rename(draft, &self.file)?;
        while !self.is_routed(&host)? {
            ensure!(saved.elapsed() < PATIENCE, "the change never went live");
            thread::sleep(Duration::from_millis(5));
        }
        let took = saved.elapsed();
        // The next change would otherwise wait for the old table to be freed.
        thread::sleep(took / 4);
        Ok(took)
    }
}
