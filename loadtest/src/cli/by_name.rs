//! `loadtest by-name`

use std::num::NonZeroUsize;

use anyhow::Result;

use super::common::{Common, capacity};
use crate::contender::gateway::Gateway;
use crate::contender::peer::Peer;
use crate::contender::{Entry, Kind, Setting};
use crate::names::{Dial, Routes};
use crate::workload::Workload;

#[derive(clap::Args)]
pub struct ByName {
    /// How many names the clients use in turn
    #[arg(long, value_name = "N", default_value = "1")]
    names: NonZeroUsize,

    #[command(flatten)]
    common: Common,
}

impl ByName {
    pub fn run(self) -> Result<()> {
        let program = self.common.subject.snigate()?;
        let cores = self.common.subject.isolate(Some(&program))?;
        let gateway = Gateway::new(program, Vec::new());
        let setting = |dial| Setting {
            core: cores.proxy,
            routes: Routes::wildcards(self.names.get(), dial),
            connections: capacity(0),
        };

        let declared = Entry::new("declared", Kind::Gateway(gateway.clone(), setting(Dial::Declared)));
        let by_name = Entry::new("by-name", Kind::Gateway(gateway, setting(Dial::ByName))).against(&declared);
        let mut entries = vec![declared, by_name];
        let nginx = Peer::Nginx { buffer: "16k" };
        if nginx.is_installed() {
            entries.push(Entry::new("nginx-resolver", Kind::Peer(nginx, setting(Dial::ByName))));
        } else {
            eprintln!("leaving out nginx, which isn't installed");
        }
        self.common.measure(&entries, &[Workload::Churn], 0, Some(cores))
    }
}
