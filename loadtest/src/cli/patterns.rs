//! `loadtest patterns`

use std::num::NonZeroUsize;

use anyhow::Result;

use super::common::{Common, capacity};
use crate::contender::gateway::Gateway;
use crate::contender::{Entry, Kind, Setting};
use crate::names::{Matching, Part, Routes};
use crate::workload::Workload;

#[derive(clap::Args)]
pub struct Patterns {
    /// How many routes each table has, each with one pattern or one exact name
    #[arg(long, value_name = "N", default_value = "1000")]
    routes: NonZeroUsize,

    #[command(flatten)]
    common: Common,
}

impl Patterns {
    pub fn run(self) -> Result<()> {
        let program = self.common.subject.snigate()?;
        let cores = self.common.subject.isolate(Some(&program))?;
        let gateway = Gateway::new(program, Vec::new());
        let entry = |name: &str, matching| {
            let routes = Routes { matching, ..Routes::exact(self.routes.get()) };
            let setting = Setting { core: cores.proxy, routes, connections: capacity(0) };
            Entry::new(name, Kind::Gateway(gateway.clone(), setting))
        };

        let mut entries = vec![entry("exact", Matching::Exact)];
        for (name, part) in [("prefix", Part::Prefix), ("suffix", Part::Suffix), ("middle", Part::Middle)] {
            entries.push(entry(name, Matching::Regex(part)).against(&entries[0]));
        }
        self.common.measure(&entries, &[Workload::Churn], 0, Some(cores))
    }
}
