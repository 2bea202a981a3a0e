//! `loadtest soak`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::common::{SNIGATE_VARIABLE, parse_time};
use crate::contender::gateway;
use crate::soak::{self, sandbox};

#[derive(clap::Args)]
pub struct Soak {
    /// The snigate binary to soak [default: build this workspace's in release mode]
    #[arg(long, value_name = "PATH", env = SNIGATE_VARIABLE)]
    snigate: Option<PathBuf>,

    /// How long to go on, such as 30s or 20m; a run has at least three cycles of faults
    #[arg(long, value_name = "TIME", default_value = "20m", value_parser = parse_time)]
    duration: Duration,

    /// Reach the gateway over a link with an MTU of 1500, delay, reordering and packet loss (needs root)
    #[arg(long)]
    lossy: bool,

    /// Let the gateway offload on that link, behind a stateful firewall (needs bpftool)
    #[arg(long, requires = "lossy")]
    offload: bool,
}

impl Soak {
    pub fn run(self) -> Result<()> {
        let program = self.snigate.map_or_else(|| gateway::build(self.offload), Ok)?;
        if sandbox::is_inside() {
            soak::run(&program, self.duration, self.lossy, self.offload)
        } else {
            sandbox::rerun(SNIGATE_VARIABLE, &program)
        }
    }
}
