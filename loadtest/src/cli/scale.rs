//! `loadtest scale`

use anyhow::Result;
use clap::builder::RangedU64ValueParser;

use super::common::{Common, capacity};
use crate::contender::gateway::Gateway;
use crate::contender::{Entry, Kind, Setting};
use crate::names::{Matching, Routes};
use crate::workload::Workload;

const FEW: usize = 10;

#[derive(clap::Args)]
pub struct Scale {
    /// The size of the large table, which is compared with one of 10
    #[arg(long, value_name = "N", default_value = "50000")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(FEW as u64 + 1..))]
    routes: usize,

    #[command(flatten)]
    common: Common,
}

impl Scale {
    pub fn run(self) -> Result<()> {
        let program = self.common.subject.snigate()?;
        let cores = self.common.subject.isolate(Some(&program))?;
        let gateway = Gateway::new(program, Vec::new());

        let mut entries = Vec::new();
        for (label, matching) in [("exact", Matching::Exact), ("wildcard", Matching::Wildcard)] {
            let entry = |count| {
                let routes = Routes { matching, ..Routes::exact(count) };
                let setting = Setting { core: cores.proxy, routes, connections: capacity(0) };
                Entry::new(format!("{label}-{count}"), Kind::Gateway(gateway.clone(), setting))
            };
            let few = entry(FEW);
            let many = entry(self.routes).against(&few);
            entries.extend([few, many]);
        }
        self.common.measure(&entries, &[Workload::Churn], 0, Some(cores))
    }
}
