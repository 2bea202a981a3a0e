//! `loadtest quic`

use anyhow::Result;

use super::common::Subject;
use crate::{host, quic};

#[derive(clap::Args)]
pub struct Quic {
    #[command(flatten)]
    subject: Subject,

    /// How many turns each contender gets at each workload
    #[arg(long, value_name = "N", default_value = "12")]
    rounds: usize,

    /// How many idle sessions the memory is measured with
    #[arg(long, value_name = "N", default_value = "3000")]
    idle_sessions: usize,
}

impl Quic {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let core = self.subject.isolate(Some(&program))?.proxy;
        host::raise_file_limit()?;
        crate::wire::quic::runtime()?.block_on(quic::compare(&program, core, self.rounds, self.idle_sessions))
    }
}
