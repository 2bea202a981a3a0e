//! What a process and all its descendants use.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

/// A proxy that is still running this long after its traffic stopped isn't about to sleep.
const SETTLE: Duration = Duration::from_millis(50);

/// A process and its descendants, as they were when looked up.
pub struct Family {
    pids: Vec<u32>,
}

/// Nanoseconds on a core, user and system, by thread.
pub struct CpuReading(HashMap<u32, u64>);

#[derive(Clone, Copy)]
pub struct Footprint {
    pub resident_bytes: u64,
    pub descriptors: usize,
}

impl Family {
    pub fn of(root: u32) -> Self {
        let parents: Vec<(u32, u32)> = numbered("/proc")
            .filter_map(|pid| Some((pid, Stat::read(&format!("/proc/{pid}"))?.parent)))
            .collect();
        let mut pids = vec![root];
        let mut searched = 0;
        while let Some(&ancestor) = pids.get(searched) {
            pids.extend(parents.iter().filter(|(_, parent)| *parent == ancestor).map(|(pid, _)| pid));
            searched += 1;
        }
        Self { pids }
    }

    /// Waits for the threads to sleep first: a running thread's count lags by up to a timer tick.
    pub fn cpu(&self) -> Result<CpuReading> {
        let running = |path: &str| Stat::read(path).is_some_and(|stat| stat.running);
        let deadline = Instant::now() + SETTLE;
        while self.threads().any(|(_, path)| running(&path)) && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
        let times: HashMap<_, _> =
            self.threads().filter_map(|(id, path)| Some((id, on_cpu(&path)?))).collect();
        ensure!(times.values().any(|&time| time > 0), "can't read CPU time from /proc/PID/schedstat");
        Ok(CpuReading(times))
    }

    /// The CPU time so far of each thread whose name starts with `prefix`.
    pub fn cpu_of_threads(&self, prefix: &str) -> Vec<Duration> {
        let named = |path: &str| {
            fs::read_to_string(format!("{path}/comm")).is_ok_and(|name| name.starts_with(prefix))
        };
        self.threads()
            .filter(|(_, path)| named(path))
            .filter_map(|(_, path)| on_cpu(&path))
            .map(Duration::from_nanos)
            .collect()
    }

    pub fn footprint(&self) -> Result<Footprint> {
        let mut total = Footprint { resident_bytes: 0, descriptors: 0 };
        for pid in &self.pids {
            total.resident_bytes += kibibytes(*pid, "Rss")? * 1024;
            total.descriptors += fs::read_dir(format!("/proc/{pid}/fd"))?.count();
        }
        Ok(total)
    }

    /// The most that has been resident at once, by the kernel's own high-water mark.
    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.pids.iter().map(|pid| Ok(field(&format!("/proc/{pid}/status"), "VmHWM")? * 1024)).sum()
    }

    fn threads(&self) -> impl Iterator<Item = (u32, String)> {
        self.pids.iter().flat_map(|pid| {
            let folder = format!("/proc/{pid}/task");
            numbered(&folder).map(move |id| (id, format!("{folder}/{id}")))
        })
    }
}

impl CpuReading {
    /// Thread by thread, so that one that has ended doesn't take its whole past off the sum.
    pub fn since(&self, earlier: &Self) -> Duration {
        let spent = |(id, now): (&u32, &u64)| now.saturating_sub(*earlier.0.get(id).unwrap_or(&0));
        Duration::from_nanos(self.0.iter().map(spent).sum())
    }
}

/// One of a process's totals of memory, such as `Rss`.
pub fn kibibytes(pid: u32, total: &str) -> Result<u64> {
    // This walks the page tables, where `statm` gives a counter that may lag.
    field(&format!("/proc/{pid}/smaps_rollup"), total)
}

/// The number that follows `name` and a colon.
fn field(path: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(path).with_context(|| format!("can't read {path}"))?;
    let field = text.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(name)).nth(1);
    Ok(field.with_context(|| format!("no {name} in {path}"))?.parse()?)
}

/// The CPU time of the calling thread, good to a timer tick.
pub fn own_cpu() -> Duration {
    Duration::from_nanos(on_cpu("/proc/thread-self").unwrap_or(0))
}

struct Stat {
    running: bool,
    parent: u32,
}

impl Stat {
    fn read(task: &str) -> Option<Self> {
        let text = fs::read_to_string(format!("{task}/stat")).ok()?;
        // The program's name comes first, in brackets, and may hold anything.
        let mut fields = text.rsplit_once(')')?.1.split_whitespace();
        Some(Self { running: fields.next()? == "R", parent: fields.next()?.parse().ok()? })
    }
}

fn on_cpu(task: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("{task}/schedstat")).ok()?;
    text.split_whitespace().next()?.parse().ok()
}

fn numbered(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
