//! What a reader needs to know about the machine to compare two reports.

use std::fs;

use serde::Serialize;

use super::{Cores, namespace};

#[derive(Serialize)]
pub struct Machine {
    pub cpu: String,
    pub cpu_count: usize,
    pub kernel: String,
    pub congestion_control: String,
    pub pinned: Option<Cores>,
    pub root: bool,
    pub own_network_namespace: bool,
    pub tcp_max_tw_buckets: Option<u64>,
}

impl Machine {
    pub fn describe(pinned: Option<Cores>) -> Self {
        let cpuinfo = read("/proc/cpuinfo");
        let values = |key: &'static str| {
            let pairs = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            pairs.filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim())
        };
        Self {
            cpu: values("model name").next().unwrap_or(std::env::consts::ARCH).to_owned(),
            cpu_count: values("processor").count(),
            kernel: read("/proc/sys/kernel/osrelease"),
            congestion_control: read(namespace::CONGESTION_CONTROL),
            pinned,
            root: rustix::process::geteuid().is_root(),
            own_network_namespace: namespace::is_inside(),
            tcp_max_tw_buckets: read("/proc/sys/net/ipv4/tcp_max_tw_buckets").parse().ok(),
        }
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}
