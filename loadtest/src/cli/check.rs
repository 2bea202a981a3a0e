//! `loadtest check`

use std::num::NonZeroUsize;

use anyhow::Result;

use super::common::Subject;
use crate::growth::{Bench, check};

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    subject: Subject,

    /// How many Domains the small configuration has
    #[arg(long, value_name = "N", default_value = "2000")]
    few: NonZeroUsize,

    /// How many the large one has
    #[arg(long, value_name = "N", default_value = "20000")]
    many: NonZeroUsize,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let cores = self.subject.isolate(Some(&program))?;
        check::few_against_many(&Bench { program, core: cores.proxy }, self.few.get(), self.many.get())
    }
}
