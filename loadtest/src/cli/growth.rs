//! `loadtest growth`

use anyhow::Result;

use super::common::Subject;
use crate::growth::{Bench, idle, reload, workers};
use crate::host;

#[derive(clap::Args)]
pub struct Growth {
    #[command(flatten)]
    subject: Subject,
}

impl Growth {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let cores = self.subject.isolate(Some(&program))?;
        let file_limit = host::raise_file_limit()?;
        let bench = Bench { program, core: cores.proxy };
        reload::one_change(&bench, 10_000)?;
        reload::one_change(&bench, 100_000)?;
        reload::many_reloads(&bench, 10_000, 200)?;
        workers::share_load(&bench, 4)?;
        idle::up_to(&bench, file_limit)
    }
}
