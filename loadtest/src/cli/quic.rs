//! `loadtest quic`

use anyhow::Result;

use super::common::{SNIGATE_VARIABLE, Subject};
use crate::host::namespace;
use crate::{host, quic};

#[derive(clap::Args)]
pub struct Quic {
    #[command(flatten)]
    subject: Subject,

    /// The workloads to run [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = quic::WORKLOADS.map(|workload| workload.key))]
    only: Vec<String>,

    /// How many turns each contender gets at each workload
    #[arg(long, value_name = "N", default_value = "12")]
    rounds: usize,

    /// How many idle sessions the memory is measured with
    #[arg(long, value_name = "N", default_value = "3000")]
    idle_sessions: usize,

    /// Put each proxy in a namespace of its own, count all CPU, and let snigate offload (needs root and clang)
    #[arg(long, conflicts_with_all = ["no_namespace", "idle_sessions"])]
    offload: bool,
}

impl Quic {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate_with(self.offload)?;
        if self.offload {
            namespace::enter_split([(SNIGATE_VARIABLE, program.as_path())])?;
        }
        let core = self.subject.isolate(Some(&program))?.proxy;
        host::raise_file_limit()?;
        let mut workloads = quic::WORKLOADS.to_vec();
        workloads.retain(|workload| self.only.is_empty() || self.only.iter().any(|key| key == workload.key));
        let runtime = crate::wire::quic::runtime()?;
        match self.offload {
            true => quic::offload::compare(&runtime, &program, core, &workloads, self.rounds),
            false => {
                runtime.block_on(quic::compare(&program, core, &workloads, self.rounds, self.idle_sessions))
            }
        }
    }
}
