//! The quantities that a turn measures.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Figure {
    /// Unique within a workload, and stable for scripts.
    pub key: &'static str,
    pub label: &'static str,
    pub unit: &'static str,
    /// A cost by which contenders are ranked, lower being better. The others give context.
    pub ranked: bool,
}

/// What one turn of one contender gave.
pub type Sample = Vec<(Figure, f64)>;

impl Figure {
    pub const CPU_PER_CONNECTION: Self = Self::cost("cpu", "CPU per connection", "µs");
    pub const CPU_PER_ROUND_TRIP: Self = Self::cost("cpu", "CPU per round trip", "µs");
    pub const CPU_PER_GIB: Self = Self::cost("cpu", "CPU per GiB", "ms");
    pub const P50: Self = Self::cost("p50", "p50", "µs");
    pub const ADDED_P50: Self = Self::cost("added_p50", "added to p50", "µs");
    pub const P99: Self = Self::cost("p99", "p99", "µs");
    pub const MEMORY_EACH: Self = Self::cost("memory_each", "memory per connection", "B");

    pub const RATE: Self = Self::context("rate", "rate", "/s");
    pub const THROUGHPUT: Self = Self::context("throughput", "bulk", "GiB/s");
    pub const DESCRIPTORS_EACH: Self = Self::context("descriptors_each", "descriptors each", "");
    pub const RESIDENT: Self = Self::context("resident", "resident", "MiB");
    pub const LOOKED_UP: Self = Self::context("looked_up", "looked up", "%");
    pub const OFFLOADED: Self = Self::context("offloaded", "offloaded", "%");
    pub const PROXY_BUSY: Self = Self::context("proxy_busy", "proxy busy", "%");
    pub const LOAD_BUSY: Self = Self::context("load_busy", "load busy", "%");

    const fn cost(key: &'static str, label: &'static str, unit: &'static str) -> Self {
        Self { key, label, unit, ranked: true }
    }

    const fn context(key: &'static str, label: &'static str, unit: &'static str) -> Self {
        Self { key, label, unit, ranked: false }
    }
}
