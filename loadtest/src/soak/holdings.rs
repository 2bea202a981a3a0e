//! The memory and descriptors that a gateway holds.

use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use rustix::process::Pid;

use crate::host::usage;

#[derive(Clone, Copy)]
pub struct Holdings {
    /// Resident and anonymous: pages of the binary come and go with the machine's cache.
    pub kibibytes: u64,
    /// All but the ends of pipes.
    pub descriptors: usize,
    /// Apart, because each worker keeps a few pipes for the next bulk flow.
    pub pipe_ends: usize,
}

impl Holdings {
    /// The least of several looks, since a lookup or a poll holds a descriptor for a moment.
    pub fn at_rest(pid: Pid) -> Result<Self> {
        let mut least = Self::now(pid)?;
        for _ in 0..15 {
            thread::sleep(Duration::from_millis(70));
            let next = Self::now(pid)?;
            if next.descriptors <= least.descriptors {
                least = next;
            }
        }
        Ok(least)
    }

    pub fn now(pid: Pid) -> Result<Self> {
        let kibibytes = usage::kibibytes(pid.as_raw_pid().cast_unsigned(), "Anonymous")?;
        let entries = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
        let targets: Vec<_> = entries.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
        let pipe_ends = targets.iter().filter(|target| target.to_string_lossy().starts_with("pipe:")).count();
        Ok(Self { kibibytes, descriptors: targets.len() - pipe_ends, pipe_ends })
    }
}
