//! `loadtest kernel`

use anyhow::{Result, ensure};

use super::common::Subject;
use crate::growth::{Bench, kernel};
use crate::host::namespace;

#[derive(clap::Args)]
pub struct Kernel {
    #[command(flatten)]
    subject: Subject,
}

impl Kernel {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let bench = Bench { core: self.subject.isolate(Some(&program))?.proxy, program };
        ensure!(
            namespace::is_inside(),
            "this changes the network's settings, so it needs a namespace of its own"
        );
        kernel::stalled_readers(&bench)?;
        kernel::source_ports(&bench)
    }
}
