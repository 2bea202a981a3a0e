//! `loadtest domains`

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::Result;

use super::common::Subject;
use crate::growth::{Bench, domains};

#[derive(clap::Args)]
pub struct Domains {
    #[command(flatten)]
    subject: Subject,

    /// How many Domains
    #[arg(long, value_name = "N", default_value = "1000")]
    count: NonZeroUsize,

    /// How long to watch them once Ready; the default is the time between two rounds of probes
    #[arg(long, value_name = "SECONDS", default_value = "180")]
    watch: NonZeroU64,
}

impl Domains {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let cores = self.subject.isolate(Some(&program))?;
        let bench = Bench { program, core: cores.proxy };
        domains::issue_and_watch(&bench, self.count.get(), Duration::from_secs(self.watch.get()))
    }
}
