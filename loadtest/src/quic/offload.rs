//! What QUIC costs when the kernel forwards it. The kernel does so on the sender's time, so a cost here is the CPU of
//! the proxy and the load together, less that of a direct connection in the same round.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use rand::seq::SliceRandom;
use tokio::runtime::Runtime;

use super::{Proxy, Workload, connect};
use crate::contender::gateway;
use crate::host::namespace;
use crate::host::usage::Family;
use crate::meter;
use crate::stats::Spread;
use crate::wire::quic;

const NAMES: [&str; 4] = ["snigate", "relay", "nginx", "direct"];

/// One contender's turn at one workload.
struct Turn {
    /// The CPU of both cores, in the workload's unit.
    cpu: f64,
    /// Round trips, or GiB, each second.
    rate: f64,
    /// How many of the turn's sessions the kernel forwarded.
    offloaded: u64,
}

pub fn compare(
    runtime: &Runtime,
    program: &Path,
    core: usize,
    workloads: &[Workload],
    rounds: usize,
) -> Result<()> {
    let backend = runtime.block_on(async { quic::serve((namespace::load_ip(), 0).into(), 0) })?;
    let contenders = [
        Some(Proxy::snigate(program, &["--offload=all"], core, backend)?),
        Some(Proxy::snigate(program, &[], core, backend)?),
        Some(Proxy::nginx(core, backend)?),
        None,
    ];
    for workload in workloads {
        let mut turns: [Vec<Turn>; 4] = Default::default();
        let mut order = [0, 1, 2, 3];
        // The first round isn't counted: it grows the buffers that this workload needs.
        for round in 0..=rounds {
            order.shuffle(&mut rand::rng());
            for at in order {
                let proxy = contenders[at].as_ref();
                let turn = take_turn(runtime, proxy, backend, workload).with_context(|| {
                    let last_words = proxy.map(|proxy| proxy.process.last_words()).unwrap_or_default();
                    format!("{} failed{last_words}", NAMES[at])
                })?;
                turns[at].extend((round > 0).then_some(turn));
            }
        }
        report(workload, &turns)?;
    }
    Ok(())
}

/// Without a proxy, the clients connect to the backend.
fn take_turn(
    runtime: &Runtime,
    proxy: Option<&Proxy>,
    backend: SocketAddr,
    workload: &Workload,
) -> Result<Turn> {
    let offloaded = || proxy.and_then(|proxy| proxy.admin).map_or(Ok(0), offloaded_sessions);
    let before = offloaded()?;
    let address = proxy.map_or(backend, |proxy| proxy.address);
    let connections = runtime.block_on(connect(address, workload.connections))?;
    let family = proxy.map(|proxy| Family::of(proxy.process.id()));
    let (amount, spent) = meter::measure(family.as_ref(), || runtime.block_on(workload.play(connections)))?;
    Ok(Turn {
        cpu: (spent.load + spent.proxy.unwrap_or_default()).as_secs_f64() * workload.scale / amount,
        rate: spent.per_second(amount),
        offloaded: offloaded()? - before,
    })
}

fn offloaded_sessions(admin: SocketAddr) -> Result<u64> {
    let metrics = gateway::get(admin, "/metrics")?.context("no metrics")?;
    let count = metrics
        .lines()
        .find_map(|line| line.strip_prefix("snigate_quic_offload_total{result=\"offloaded\"} "));
    Ok(count.map_or(Ok(0), str::parse)?)
}

fn report(workload: &Workload, turns: &[Vec<Turn>; 4]) -> Result<()> {
    let [.., nginx, direct] = turns;
    let costs =
        |turns: &[Turn]| Vec::from_iter(turns.iter().zip(direct).map(|(turn, alone)| turn.cpu - alone.cpu));
    let median =
        |values: Vec<f64>| Spread::of(values).map(|spread| spread.median).context("no round was run");
    let Workload { name, unit, connections, .. } = workload;
    let out = &mut io::stdout();
    writeln!(
        out,
        "{name:24} {:>11} {:>11}  {:22} {:>10} {:>10}",
        "all CPU", "cost", "of nginx [quartiles]", "a second", "offloaded"
    )?;
    for (contender, turns) in NAMES.into_iter().zip(turns) {
        let cpu = median(turns.iter().map(|turn| turn.cpu).collect())?;
        let cost = median(costs(turns))?;
        let Spread { q1, median: ratio, q3 } =
            Spread::of_ratios(&costs(turns), &costs(nginx)).context("nginx cost nothing")?;
        let ratio = format!("{ratio:.2} [{q1:.2}, {q3:.2}]");
        let rate = median(turns.iter().map(|turn| turn.rate).collect())?;
        let decimals = if rate < 100.0 { 2 } else { 0 };
        let offloaded: u64 = turns.iter().map(|turn| turn.offloaded).sum();
        let share = 100.0 * offloaded as f64 / (turns.len() * connections) as f64;
        writeln!(
            out,
            "  {contender:22} {cpu:8.1} {unit} {cost:8.1} {unit}  {ratio:22} {rate:10.decimals$} {share:9.0}%"
        )?;
    }
    Ok(())
}
