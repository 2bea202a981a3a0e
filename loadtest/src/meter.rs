//! Time and CPU spent over a stretch of work.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::figure::{Figure, Sample};
use crate::host::namespace;
use crate::host::usage::{self, Family};

pub struct Spent {
    pub wall: Duration,
    pub load: Duration,
    pub proxy: Option<Duration>,
}

/// `work` should start and end with nothing in flight, so that cost and count cover the same.
pub fn measure<T>(proxy: Option<&Family>, work: impl FnOnce() -> Result<T>) -> Result<(T, Spent)> {
    let before = proxy.map(Family::cpu).transpose()?;
    let start = Instant::now();
    let own = usage::own_cpu();
    let outcome = work()?;
    let wall = start.elapsed();
    let load = usage::own_cpu() - own;
    let after = proxy.map(Family::cpu).transpose()?;
    let proxy = after.zip(before).map(|(after, before)| after.since(&before));
    Ok((outcome, Spent { wall, load, proxy }))
}

impl Spent {
    /// CPU seconds times `scale`. With the proxies in a namespace of their own, the load's count too, since the
    /// kernel forwards on the sender's time.
    pub fn cost(&self, figure: Figure, scale: f64) -> Sample {
        if namespace::is_split() {
            return vec![(figure, (self.load + self.proxy.unwrap_or_default()).as_secs_f64() * scale)];
        }
        self.of_proxy(figure, scale)
    }

    /// The proxy's CPU seconds times `scale`, if there is a proxy to measure.
    pub fn of_proxy(&self, figure: Figure, scale: f64) -> Sample {
        self.proxy.iter().map(|cpu| (figure, cpu.as_secs_f64() * scale)).collect()
    }

    pub fn per_second(&self, amount: f64) -> f64 {
        amount / self.wall.as_secs_f64()
    }

    /// How busy each core was, which tells who set the pace.
    pub fn busy(&self) -> Sample {
        let percent = self.per_second(100.0);
        let mut sample = self.of_proxy(Figure::PROXY_BUSY, percent);
        sample.push((Figure::LOAD_BUSY, (self.load.as_secs_f64() * percent).min(100.0)));
        sample
    }
}
