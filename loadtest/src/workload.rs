//! The kinds of traffic, and what one turn of each measures.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::contender::Contender;
use crate::figure::{Figure, Sample};
use crate::load::{Load, Operation, Pace, Script};
use crate::meter::measure;
use crate::names::{Dial, Routes};
use crate::stats::quantile;

/// Connections at a time in churn, tls and chat.
pub const WIDTH: usize = 64;

const DOWNLOADS: usize = 4;

/// Lets downloads open their windows before pings are timed beside them.
const RAMP: Duration = Duration::from_millis(30);

const MIB: f64 = (1 << 20) as f64;
const GIB: f64 = (1 << 30) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    Churn,
    Bulk,
    Chat,
    Ping,
    PingBulk,
    Idle,
    Tls,
    /// Only for gateways that dial by name.
    #[value(skip)]
    Crowded,
}

/// How much work a turn is.
#[derive(Clone, Copy)]
pub struct Turn {
    pub length: Duration,
    /// Connections or round trips a second, in place of as many as possible.
    pub rate: Option<u32>,
    pub idle_connections: usize,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Churn => "churn",
            Self::Bulk => "bulk",
            Self::Chat => "chat",
            Self::Ping => "ping",
            Self::PingBulk => "ping-bulk",
            Self::Idle => "idle",
            Self::Tls => "tls",
            Self::Crowded => "crowded",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Churn => "64 at a time: a 1.8 KB hello, 4 KiB back, 256 B each way, close",
            Self::Bulk => "4 long downloads",
            Self::Chat => "64 long connections, 256 B each way in turn",
            Self::Ping => "one connection, 256 B each way in turn",
            Self::PingBulk => "ping beside 4 long downloads",
            Self::Idle => "connections that go quiet after their first exchange",
            Self::Tls => "64 at a time: a full TLS 1.3 handshake, 256 B each way, close",
            Self::Crowded => {
                "how long a connection to a declared endpoint takes, beside three by name for each"
            }
        }
    }

    /// Gives `contender` one turn.
    pub fn run(self, contender: &mut Contender, turn: Turn) -> Result<Sample> {
        let connections_before = contender.target.connections();
        let lookups_before = contender.lookups();
        let mut sample = self.run_traffic(contender, turn)?;
        if let Some((before, after)) = lookups_before.zip(contender.lookups()) {
            let connections = contender.target.connections() - connections_before;
            sample.push((Figure::LOOKED_UP, 100.0 * (after.all - before.all) as f64 / connections as f64));
        }
        Ok(sample)
    }

    fn run_traffic(self, contender: &mut Contender, turn: Turn) -> Result<Sample> {
        match self {
            Self::Churn => churn(contender, turn, Script::Visit),
            Self::Tls => churn(contender, turn, Script::Handshake),
            Self::Bulk => bulk(contender, turn),
            Self::Chat => chat(contender, turn),
            Self::Ping => ping(contender, turn, 0),
            Self::PingBulk => ping(contender, turn, DOWNLOADS),
            Self::Idle => idle(contender, turn),
            Self::Crowded => crowded(contender, turn),
        }
    }
}

/// Uses every route once, so that what a proxy sets up on first use isn't charged to a turn.
pub fn visit_every_route(contender: &mut Contender) -> Result<()> {
    let pace = Pace::Count(match contender.entry.routes() {
        Some(Routes { dial: Dial::Flooded { warm_up, .. }, .. }) => warm_up,
        Some(routes) => routes.count,
        None => 1,
    });
    let mut load = contender.load()?;
    load.run(Operation::Connect(Script::Visit), WIDTH, pace)?;
    load.close()
}

impl Turn {
    fn pace(self) -> Pace {
        match self.rate {
            Some(per_second) => Pace::Fixed { per_second, length: self.length },
            None => Pace::Flat(self.length),
        }
    }

    /// Flat out, latency only restates the rate, so it is reported at a fixed rate alone.
    fn queueing(self, latencies: &[Duration]) -> Sample {
        self.rate.map(|_| percentiles(latencies)).unwrap_or_default()
    }
}

fn churn(contender: &mut Contender, turn: Turn, script: Script) -> Result<Sample> {
    let proxy = contender.family();
    let mut load = contender.load()?;
    let (latencies, spent) = measure(proxy.as_ref(), || {
        let latencies = load.run(Operation::Connect(script), WIDTH, turn.pace())?;
        load.close()?;
        Ok(latencies)
    })?;
    let count = latencies.len() as f64;
    let cost = spent.cost(Figure::CPU_PER_CONNECTION, 1e6 / count);
    let rate = vec![(Figure::RATE, spent.per_second(count))];
    Ok([cost, turn.queueing(&latencies), rate, spent.busy()].concat())
}

fn crowded(contender: &mut Contender, turn: Turn) -> Result<Sample> {
    let pace = Pace::Random { per_second: turn.rate.context("it needs a rate")?, length: turn.length };
    let proxy = contender.family();
    contender.target.has_probes = true;
    let mut load = contender.load()?;
    let (latencies, spent) = measure(proxy.as_ref(), || {
        let latencies = load.run(Operation::Connect(Script::Visit), WIDTH, pace)?;
        load.close()?;
        Ok(latencies)
    })?;
    contender.target.has_probes = false;
    ensure!(!latencies.is_empty(), "no connection was timed; raise --rate or --turn");
    Ok([percentiles(&latencies), spent.of_proxy(Figure::PROXY_BUSY, spent.per_second(100.0))].concat())
}

fn bulk(contender: &mut Contender, turn: Turn) -> Result<Sample> {
    let proxy = contender.family();
    let mut load = contender.load()?;
    let ((), spent) = measure(proxy.as_ref(), || {
        load.start_downloads(DOWNLOADS)?;
        load.wait(turn.length)?;
        load.close()
    })?;
    let gibibytes = load.downloaded() as f64 / GIB;
    let cost = spent.cost(Figure::CPU_PER_GIB, 1e3 / gibibytes);
    let throughput = vec![(Figure::THROUGHPUT, spent.per_second(gibibytes))];
    Ok([cost, throughput, spent.busy()].concat())
}

fn chat(contender: &mut Contender, turn: Turn) -> Result<Sample> {
    let proxy = contender.family();
    let mut load = contender.load()?;
    hold(&mut load, WIDTH)?;
    let (latencies, spent) = measure(proxy.as_ref(), || load.run(Operation::Exchange, WIDTH, turn.pace()))?;
    load.close()?;
    let count = latencies.len() as f64;
    let cost = spent.cost(Figure::CPU_PER_ROUND_TRIP, 1e6 / count);
    let rate = vec![(Figure::RATE, spent.per_second(count))];
    Ok([cost, turn.queueing(&latencies), rate, spent.busy()].concat())
}

fn ping(contender: &mut Contender, turn: Turn, downloads: usize) -> Result<Sample> {
    let mut load = contender.load()?;
    hold(&mut load, 1)?;
    if downloads > 0 {
        load.start_downloads(downloads)?;
        load.wait(RAMP)?;
    }
    let before = load.downloaded();
    let (latencies, spent) = measure(None, || load.run(Operation::Exchange, 1, turn.pace()))?;
    let gibibytes = (load.downloaded() - before) as f64 / GIB;
    load.close()?;

    let mut sample = percentiles(&latencies);
    sample.push((Figure::RATE, spent.per_second(latencies.len() as f64)));
    if downloads > 0 {
        sample.push((Figure::THROUGHPUT, spent.per_second(gibibytes)));
    }
    Ok(sample)
}

fn idle(contender: &mut Contender, turn: Turn) -> Result<Sample> {
    // A process that has seen load keeps freed memory, and would seem to need none.
    *contender = contender.entry.start()?;
    let proxy = contender.family();
    let footprint = || proxy.as_ref().map(|family| family.footprint()).transpose();
    let mut load = contender.load()?;

    // The first connection pages in code, which the later ones don't need again.
    hold(&mut load, 1)?;
    let before = footprint()?;
    hold(&mut load, turn.idle_connections)?;
    let ((), spent) = measure(proxy.as_ref(), || load.wait(turn.length))?;
    let after = footprint()?;
    // Every one of them must still work.
    let width = WIDTH.min(turn.idle_connections);
    load.run(Operation::Exchange, width, Pace::Count(turn.idle_connections + 1))?;
    load.close()?;

    let Some((before, after)) = before.zip(after) else {
        return Ok(Sample::new());
    };
    let each = |before: f64, after: f64| (after - before) / turn.idle_connections as f64;
    let held = vec![
        (Figure::MEMORY_EACH, each(before.resident_bytes as f64, after.resident_bytes as f64)),
        (Figure::DESCRIPTORS_EACH, each(before.descriptors as f64, after.descriptors as f64)),
        (Figure::RESIDENT, after.resident_bytes as f64 / MIB),
    ];
    Ok([held, spent.of_proxy(Figure::PROXY_BUSY, spent.per_second(100.0))].concat())
}

/// Opens connections that stay after their first exchange.
pub fn hold(load: &mut Load, count: usize) -> Result<()> {
    load.run(Operation::Connect(Script::Stay), WIDTH, Pace::Count(count)).map(drop)
}

fn percentiles(latencies: &[Duration]) -> Sample {
    let mut micros: Vec<f64> = latencies.iter().map(|latency| latency.as_secs_f64() * 1e6).collect();
    micros.sort_unstable_by(f64::total_cmp);
    vec![(Figure::P50, quantile(&micros, 0.5)), (Figure::P99, quantile(&micros, 0.99))]
}
