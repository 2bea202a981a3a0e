//! `loadtest flood`

use anyhow::Result;

use super::common::{Common, capacity};
use crate::contender::gateway::Gateway;
use crate::contender::{Entry, Kind, Setting};
use crate::growth::{Bench, flood};
use crate::names::{Answers, Dial, Routes};
use crate::workload::Workload;

// A p99 needs long turns, and the rate must leave room for the dearest names.
#[derive(clap::Args)]
#[command(mut_arg("rounds", |arg| arg.default_value("10")))]
#[command(mut_arg("turn", |arg| arg.default_value("1s")))]
#[command(mut_arg("rate", |arg| arg.default_value("1500")))]
#[command(mut_arg("no_namespace", |arg| arg.hide(true)))]
pub struct Flood {
    /// How many short names with one address to measure the memory with; 0 leaves that out
    #[arg(long, value_name = "N", default_value = "1000000")]
    names: usize,

    /// The same for the longest names, each with ten addresses of its own
    #[arg(long, value_name = "N", default_value = "100000")]
    worst_names: usize,

    /// How many names fill a gateway's cache before its latency is measured
    #[arg(long, value_name = "N", default_value = "12000")]
    warm_up: usize,

    #[command(flatten)]
    common: Common,
}

impl Flood {
    pub fn run(self) -> Result<()> {
        let program = self.common.subject.snigate()?;
        let cores = self.common.subject.isolate(Some(&program))?;
        let gateway = Gateway::new(program.clone(), Vec::new());
        let entry = |name: &str, dial| {
            let routes = Routes::wildcards(1, dial);
            let setting = Setting { core: cores.proxy, routes, connections: capacity(0) };
            Entry::new(name, Kind::Gateway(gateway.clone(), setting))
        };

        let mut entries = vec![entry("one-name", Dial::ByName)];
        for (name, answers) in [("new-names", Answers::Usual), ("worst-names", Answers::Worst)] {
            entries.push(entry(name, Dial::Flooded { answers, warm_up: self.warm_up }).against(&entries[0]));
        }
        self.common.measure(&entries, &[Workload::Crowded], 0, Some(cores))?;

        let bench = Bench { program, core: cores.proxy };
        for (count, answers) in [(self.names, Answers::Usual), (self.worst_names, Answers::Worst)] {
            if count > 0 {
                flood::of_names(&bench, count, answers)?;
            }
        }
        Ok(())
    }
}
