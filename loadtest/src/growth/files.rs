//! A configuration of many small files: its start, one file's change, and its cost at rest.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::{Bench, MIB};
use crate::contender::gateway;
use crate::contender::manifests::{manifest, tls_route};
use crate::contender::process::{self, Process};
use crate::host::usage::Family;
use crate::stats::Spread;
use crate::wire::hello::{self, Request};

const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(5);
/// Lets the gateway free the table that the last change replaced.
const SETTLE: Duration = Duration::from_millis(500);
/// What the two backends answer. Neither is the first byte of a TLS alert.
const FIRST: u8 = b'1';
const SECOND: u8 = b'2';

pub struct Plan {
    pub files: usize,
    pub routes_per_file: usize,
    pub samples: usize,
    pub rest: Duration,
}

/// `on_error` is the value of the gateway's `--on-error`.
pub fn start_edit_and_rest(bench: &Bench, plan: &Plan, on_error: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("config");
    let first = start_backend(FIRST)?;
    let second = start_backend(SECOND)?;
    let tenant = |number| Tenant { number, routes: plan.routes_per_file, edition: 0, endpoint: first };
    fs::create_dir(&config)?;
    for tenant in (0..plan.files).map(tenant) {
        fs::write(tenant.path(&config), tenant.manifests())?;
    }

    let [listen, admin] = process::free_addresses()?;
    let mut command = Process::command(&bench.program, bench.core)?;
    command.args(["run", "--workers=1", "--on-error", on_error]);
    command.args([format!("--listen={listen}"), format!("--admin={admin}")]);
    command.arg("--config").arg(&config).arg("--state-dir").arg(folder.path().join("state"));
    gateway::remove_variables(&mut command, &["SNIGATE_"]);
    let started = Instant::now();
    let is_ready = || gateway::get(admin, "/readyz").is_ok_and(|body| body.is_some());
    let process = Process::start(command, folder.path(), is_ready)?;
    let ready = started.elapsed();
    for host in [0, plan.files - 1].map(|number| tenant(number).host(0)) {
        ensure!(answer(listen, &host)? == Some(FIRST), "ready without {host}{}", process.last_words());
    }
    println!("{} routes in {} files, --on-error {on_error}", plan.files * plan.routes_per_file, plan.files);
    println!("  {:<23} {ready:.2?}", "ready after");

    // The time from the save until a connection shows the change.
    let save = |tenant: &Tenant, expected: u8| {
        thread::sleep(SETTLE);
        let draft = config.join(".draft");
        fs::write(&draft, tenant.manifests())?;
        let saved = Instant::now();
        fs::rename(draft, tenant.path(&config))?;
        while answer(listen, &tenant.host(0))? != Some(expected) {
            ensure!(saved.elapsed() < PATIENCE, "the change never went live{}", process.last_words());
            thread::sleep(POLL);
        }
        Ok(saved.elapsed())
    };
    let mut renamed = Vec::new();
    let mut moved = Vec::new();
    for sample in 0..plan.samples {
        let mut tenant = Tenant { edition: sample + 1, ..tenant(sample * plan.files / plan.samples) };
        renamed.push(save(&tenant, FIRST)?);
        tenant.endpoint = second;
        moved.push(save(&tenant, SECOND)?);
        // The file may be picked again, and then only its route must differ.
        tenant.endpoint = first;
        moved.push(save(&tenant, FIRST)?);
    }
    report("a route is live after", &renamed)?;
    report("an endpoint after", &moved)?;

    thread::sleep(SETTLE);
    let family = Family::of(process.id());
    let before = family.cpu()?;
    thread::sleep(plan.rest);
    let spent = family.cpu()?.since(&before);
    let share = 100.0 * spent.div_duration_f64(plan.rest);
    println!("  {:<23} {share:.2}% of a core ({spent:.1?} in {:?})", "at rest", plan.rest);
    println!("  {:<23} {:.1} MiB", "resident", family.footprint()?.resident_bytes as f64 / MIB);
    Ok(())
}

fn report(label: &str, times: &[Duration]) -> Result<()> {
    let millis = || times.iter().map(|time| time.as_secs_f64() * 1e3);
    let median = Spread::of(millis()).context("no sample")?.median;
    let slowest = millis().fold(0.0, f64::max);
    println!("  {label:<23} {median:.0} ms (median of {}), {slowest:.0} ms at most", times.len());
    Ok(())
}

/// One file: a DeploymentConfig, and routes that lead to it.
struct Tenant {
    number: usize,
    routes: usize,
    /// Part of the first route's host.
    edition: usize,
    endpoint: SocketAddr,
}

impl Tenant {
    fn path(&self, config: &Path) -> PathBuf {
        config.join(format!("t{}.yaml", self.number))
    }

    fn host(&self, route: usize) -> String {
        let edition = if route == 0 { self.edition } else { 0 };
        format!("r{route}-{edition}.t{}.test", self.number)
    }

    fn manifests(&self) -> String {
        let backend = format!("t{}", self.number);
        let mut text = manifest("DeploymentConfig", &backend, &format!("endpoints: ['{}']", self.endpoint));
        for route in 0..self.routes {
            text += &tls_route(&format!("{backend}-r{route}"), &self.host(route), &backend);
        }
        text
    }
}

/// Answers every connection with `mark`, one at a time.
fn start_backend(mark: u8) -> Result<SocketAddr> {
    let listener = TcpListener::bind(("127.0.0.1", 0))?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            // A failure shows as a change that never goes live.
            let _ = stream.write_all(&[mark]).and_then(|()| io::copy(&mut stream, &mut io::sink()));
        }
    });
    Ok(address)
}

/// The first byte that a hello for `host` gets back.
fn answer(gateway: SocketAddr, host: &str) -> Result<Option<u8>> {
    let mut bytes = Vec::new();
    hello::write(&mut bytes, host, Request { seed: 0, download: false });
    let mut stream = TcpStream::connect(gateway)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&bytes)?;
    let mut byte = [0];
    Ok((stream.read(&mut byte)? == 1).then_some(byte[0]))
}
