//! `loadtest upgrade`

use anyhow::Result;

use super::common::Subject;
use crate::growth::{Bench, upgrade};
use crate::host;

#[derive(clap::Args)]
pub struct Upgrade {
    #[command(flatten)]
    subject: Subject,

    /// How many connections are open
    #[arg(long, value_name = "N", default_value = "9000")]
    connections: usize,
}

impl Upgrade {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let bench = Bench { core: self.subject.isolate(Some(&program))?.proxy, program };
        host::raise_file_limit()?;
        upgrade::moving(&bench, self.connections)
    }
}
